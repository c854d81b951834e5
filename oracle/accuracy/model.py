"""The model of a program on given inputs, which judges any number of observed results."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from accy.ir import AccyError, Array, Math, Op, Port, Program, Region, Var, bf16, f64
from oracle.accuracy import patterns, sampling, ties, truncation
from oracle.accuracy.estimates import CONCLUSIVE_SHARE, Estimate
from oracle.accuracy.evaluation import Evaluator, true_values
from oracle.accuracy.noise import Simulation, finite_or_zero, rms
from oracle.accuracy.policy import ACCUMULATORS, Policy, as_allowances
from oracle.accuracy.slicing import Selection, extents, whole
from oracle.accuracy.truncation import is_f32_matmul
from oracle.accuracy.verdicts import EXPLANATIONS, Doubt, OutputVerdict, Status, Verdict
from oracle.truth import regions
from oracle.truth.latitude import TolerancePolicy

_Sample = tuple[Selection, ...]


def _is_sum(op: Op) -> bool:
    adds = op.name in ("dot", "cumsum") or op.attrs.get("op") == "add"
    return adds and op.result.format.is_float


def _picked(x: Array, selection: Selection) -> Array:
    return x if selection == whole(x.shape) else x[np.ix_(*map(np.asarray, selection))]


class Model:
    """The true value and the admissible error of each output of `program` on `inputs`.

    `allow` adds to the program's own freedoms, and may also name an accumulator, as in
    "bf16_accumulator". `ulps` gives single ops more error. The inputs are not copied, and must not
    change while the model is in use.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Array],
        *,
        allow: Math = (),
        seed: int = 0,
        ulps: Mapping[str, float] | None = None,
    ) -> None:
        self.program, self._inputs, self._seed = program, list(map(np.asarray, inputs)), seed
        regions.check_inputs(program, self._inputs)
        self._policy = Policy(
            program.math | as_allowances(allow), TolerancePolicy(ulps=ulps or {}).ulps
        )
        self._ops = list(program.body.walk())
        self._sample = sampling.choose(program.body, seed)
        self._bodies: dict[_Sample, Region] = {}
        self._estimated: dict[tuple[object, ...], list[Estimate]] = {}
        self._true_outputs: dict[int, Array | None] = {}
        self._truncated: dict[_Sample, list[tuple[Array, Array]]] = {}
        self._ties = {
            number: ties.Ties(keys, order, op.attrs["unstable_along"][0])
            for number, var in enumerate(program.body.yields)
            if (op := ties.sort_of(program, var))
            for keys, order in [true_values(program, op.results, self._inputs)]
        }
        self._estimates(self._policy, self._sample)

    def judge(self, outputs: Sequence[Array], *, explain: bool = True) -> Verdict:
        """Judge one array for each output.

        To `explain` a failure by TF32 or an accumulator takes a model for each, built when needed.
        """
        observed = self._checked(outputs)
        for number, tied in self._ties.items():
            observed[number] = tied.as_stable(observed[number])
        with np.errstate(all="ignore"):
            sample = self._sample
            verdict = self._judge(self._policy, sample, observed)
            if verdict.status != "failed" and (wider := self._screen(observed)) != sample:
                sample, verdict = wider, self._judge(self._policy, wider, observed)
            if verdict.status == "failed":
                verdict = self._second_look(verdict, sample, observed)
            if verdict.status == "failed" and explain:
                verdict = self._explained(verdict, sample, observed)
        if sample != self._sample:
            # That sample was chosen for this result, so it would only take up memory.
            self._estimated = {key: x for key, x in self._estimated.items() if sample not in key}
        coverages = map(self._coverage, range(len(sample)), sample)
        pairs = zip(verdict.outputs, coverages, strict=True)
        return Verdict(tuple(replace(output, coverage=text) for output, text in pairs))

    def _checked(self, outputs: Sequence[Array]) -> list[Array]:
        ports, observed = self.program.outputs, list(map(np.asarray, outputs))
        if len(observed) != len(ports):
            problem = f"{self.program.name} has {len(ports)} outputs, not {len(observed)}"
            raise AccyError("bad_arity", problem)
        for port, x in zip(ports, observed, strict=True):
            if x.dtype != port.format.dtype or x.shape != port.shape:
                kind = "shape_mismatch" if x.dtype == port.format.dtype else "format_mismatch"
                raise AccyError(kind, f"the result for {port} is {x.dtype}{list(x.shape)}")
        return observed

    def _body(self, sample: _Sample) -> Region:
        if sample not in self._bodies:
            self._bodies[sample] = sampling.sliced(self.program.body, sample)
        return self._bodies[sample]

    def _estimates(self, policy: Policy, sample: _Sample) -> list[Estimate]:
        key = policy.allowed, policy.long_chains, policy.truncates_f32, sample
        if key not in self._estimated:
            evaluator = Evaluator(self._body(sample), Simulation(policy, self._seed))
            values = evaluator.evaluate(self._inputs)
            for number in self._ties:
                # `judge` settles these ties, so they leave nothing open.
                if (doubt := values[number].doubt) and doubt.reason == "tie":
                    values[number] = replace(values[number], undecided=None, doubt=None)
            values.reverse()
            saturates = any(op.name in ("exp", "exp2", "erf", "tanh") for op in self._ops)
            with np.errstate(all="ignore"):
                self._estimated[key] = [
                    Estimate(values.pop(), port.format, saturates) for port in self.program.outputs
                ]
        return self._estimated[key]

    def _screen(self, observed: Sequence[Array]) -> _Sample:
        """The sample, and whatever looks wrong outside it."""
        sample = list(self._sample)
        for number, estimate in enumerate(self._estimates(self._policy, self._sample)):
            if sample[number] == whole(observed[number].shape):
                continue
            if number not in self._true_outputs:
                true = sampling.true_output(self.program.body, self._inputs, number)
                self._true_outputs[number] = true
            true = self._true_outputs[number]
            sample[number] = sampling.with_suspects(
                sample[number], observed[number], true, estimate
            )
        return tuple(sample)

    def _judge(self, policy: Policy, sample: _Sample, observed: Sequence[Array]) -> Verdict:
        estimates = self._estimates(policy, sample)
        scales = [x.scale for x in estimates if x.scale and not x.is_zero and x.tells_zeros]
        scale = sorted(scales)[(len(scales) - 1) // 2] if scales else None
        cases = zip(self.program.outputs, sample, estimates, observed, strict=True)
        verdicts = (_judge(*case, scale) for case in cases)
        return Verdict(tuple(map(self._with_op, verdicts, self.program.body.yields)))

    def _with_op(self, verdict: OutputVerdict, output: Var) -> OutputVerdict:
        """A doubt that no single op caused names the one that gives the output."""
        if verdict.doubt is None or verdict.doubt.op:
            return verdict
        op = next((op for op in self._ops if output in op.results), None)
        return replace(verdict, doubt=replace(verdict.doubt, op=op))

    def _coverage(self, number: int, selection: Selection) -> str:
        shape = self.program.outputs[number].shape
        if selection == whole(shape):
            return ""
        sizes = (" × ".join(f"{n:,}" for n in each) for each in (extents(selection), shape))
        text = "A sample of {} of its {} elements was judged".format(*sizes)
        if number not in self._true_outputs:
            return f"{text}."
        is_compared = self._true_outputs[number] is not None
        sought = "gross errors" if is_compared else "NaNs, infinities and huge values"
        return f"{text}, and the rest were screened for {sought}."

    def _second_look(self, verdict: Verdict, sample: _Sample, observed: Sequence[Array]) -> Verdict:
        """Admit the sound implementations whose errors are too large to allow for in advance."""
        if math.isinf(verdict.ratio):
            return verdict
        if chunked := [op for op in self._body(sample).ops if "terms" in op.attrs and _is_sum(op)]:
            lenient = self._judge(replace(self._policy, long_chains=True), sample, observed)
            if lenient.status != "failed":
                # That drift is only bounded, and the bound has room for large bugs.
                return _left_open(verdict, lenient, Doubt("drift", chunked[0]))
        depth = max((op.operands[0].shape[-1] for op in self._ops if is_f32_matmul(op)), default=0)
        # Truncation multiplies the error of a sum by at most about the root of its length.
        if "tf32" in self._policy or verdict.ratio > 2 * math.sqrt(depth):
            return verdict
        lenient = self._judge(replace(self._policy, truncates_f32=True), sample, observed)
        if lenient.status == "failed":
            return verdict
        return self._if_truncated(verdict, lenient, sample)

    def _if_truncated(self, strict: Verdict, lenient: Verdict, sample: _Sample) -> Verdict:
        """A small bug is as large as truncation, but only truncation leaves its pattern."""
        if sample not in self._truncated:
            self._truncated[sample] = truncation.effects(self._body(sample), self._inputs)
        scores = []
        for before, after, effects in zip(
            strict.outputs, lenient.outputs, self._truncated[sample], strict=True
        ):
            if before.failure:
                errors = (x.astype(after.expected.dtype) - after.expected for x in effects)
                each = np.stack([after.z, *(error / after.sigma for error in errors)])
                scores.append(finite_or_zero(each[:, after.sigma > 0]).astype(np.float64))
        status = truncation.status(*np.concatenate(scores, axis=1))
        if status != "inconclusive":
            return lenient if status == "passed" else strict
        doubt = Doubt("truncation", next(filter(is_f32_matmul, self._ops)))
        return _left_open(strict, lenient, doubt)

    def _could_explain(self, name: str) -> bool:
        if name == "f16_accumulator" and any(port.format is bf16 for port in self.program.inputs):
            return False
        if name in ACCUMULATORS:
            bits = ACCUMULATORS[name].fraction_bits
            sums = (op.result.format for op in self._ops if _is_sum(op))
            return any(self._policy.accumulator(format).fraction_bits > bits for format in sums)
        if name == "tf32":
            return any(map(is_f32_matmul, self._ops))
        if name == "approx":
            return any(op.name == "tanh" and op.result.format is not f64 for op in self._ops)
        formats = {var.format for op in self._ops for var in (*op.operands, *op.results)}
        return any(format.is_float and not self._policy.flushes(format) for format in formats)

    def _explained(self, verdict: Verdict, sample: _Sample, observed: Sequence[Array]) -> Verdict:
        """Name the mildest allowance that makes the failure an error of an ordinary size."""
        failures = [x.failure for x in verdict.outputs if x.failure]
        is_local = {x.pattern for x in failures}.isdisjoint({"everywhere", "scattered", "scale"})
        if is_local or math.isinf(verdict.ratio):
            return verdict
        for name in EXPLANATIONS:
            if name in self._policy or not self._could_explain(name):
                continue
            policy = replace(self._policy, allowed=self._policy.allowed | {name})
            pairs = list(
                zip(verdict.outputs, self._judge(policy, sample, observed).outputs, strict=True)
            )
            size = max(rms(after.z) for before, after in pairs if before.failure)
            if size > 1.5 or any(after.failure for _, after in pairs):
                continue
            is_scale = all(x.pattern == "scale" for x in failures) and name != "tf32"
            # An allowance that would excuse a far larger error says nothing about this one.
            if is_scale or size < 0.02:
                return verdict
            return Verdict(
                tuple(
                    replace(x, failure=x.failure and replace(x.failure, explained_by=name))
                    for x in verdict.outputs
                )
            )
        return verdict


def _left_open(strict: Verdict, lenient: Verdict, doubt: Doubt) -> Verdict:
    pairs = zip(strict.outputs, lenient.outputs, strict=True)
    return Verdict(tuple(_undecided(after, doubt) if x.failure else x for x, after in pairs))


def _undecided(output: OutputVerdict, doubt: Doubt) -> OutputVerdict:
    nowhere = np.zeros(output.z.shape, bool)
    return replace(
        output, status="inconclusive", doubt=doubt, passed=nowhere, inconclusive=~nowhere
    )


def _doubt(estimate: Estimate, too_wide: Array, special: Array) -> Doubt:
    if special.sum() > max(too_wide.sum(), estimate.undecided.sum()):
        return Doubt("special", None)
    if estimate.undecided.sum() >= too_wide.sum():
        if estimate.doubt:
            return Doubt(estimate.doubt.reason, estimate.doubt.op)
        if not estimate.format.is_float:
            return Doubt("choice", estimate.choice)
    return Doubt("growth", estimate.loss.op if estimate.loss else None)


def _judge(
    port: Port, selection: Selection, estimate: Estimate, output: Array, scale: Array | None
) -> OutputVerdict:
    observed = _picked(output, selection)
    scores, positions = estimate.scores(observed), tuple(map(np.asarray, selection))
    failed = patterns.failed_elements(estimate, scores)
    too_wide, special = estimate.too_wide(scale), estimate.mismatched_specials(observed)
    inconclusive = np.asarray((estimate.undecided | too_wide | special) & ~failed)
    status: Status = "passed"
    failure = doubt = None
    if scores.worst > 1:
        status = "failed"
        failure = patterns.describe(estimate, scores, failed, observed, positions, port.shape)
    elif observed.size and np.isnan(estimate.true).all():
        status, doubt, inconclusive = "inconclusive", Doubt("nan", None), ~failed
    elif inconclusive.any():
        # A few open elements do not spoil a pass, unless one of them is a NaN that may be a bug.
        is_odd = np.isfinite(estimate.true) & ~np.isfinite(observed.astype(np.float64))
        if inconclusive.mean() > 1 - CONCLUSIVE_SHARE or (inconclusive & is_odd).any():
            status = "inconclusive"
        doubt = _doubt(estimate, too_wide, special)
    return OutputVerdict(
        name=port.name,
        status=status,
        sample=None if observed is output else positions,
        expected=estimate.true,
        sigma=estimate.sigma,
        z=scores.z,
        failed=failed,
        passed=np.asarray(~failed & ~inconclusive),
        inconclusive=inconclusive,
        ratio=scores.worst,
        failure=failure,
        doubt=doubt,
    )
