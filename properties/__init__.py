"""Generated values, programs and kernels. Suites yield cases, and never judge them."""

from accy.host import float_mode as _float_mode

# Modules compute constants as they are imported.
with _float_mode.default_mode():
    from properties.cases import Case, Cell, InputSet
    from properties.inputs import INPUT_KINDS, choose_inputs
    from properties.launches import Launch
    from properties.suites import SUITES, Suite

__all__ = ["INPUT_KINDS", "SUITES", "Case", "Cell", "InputSet", "Launch", "Suite", "choose_inputs"]
