"""The accuracy standard: is a result as close to the true value as a sound implementation's?

`Model(program, inputs).judge(outputs)` gives a `Verdict`. Like the reference, it knows only the IR.
"""

from oracle.accuracy.model import Model
from oracle.accuracy.policy import ACCUMULATORS, as_allowances
from oracle.accuracy.verdicts import Doubt, Failure, OutputVerdict, Verdict

__all__ = ["ACCUMULATORS", "Doubt", "Failure", "Model", "OutputVerdict", "Verdict", "as_allowances"]
