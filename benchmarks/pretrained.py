"""Pretrained models from Hugging Face: imported unchanged, run on `cpu`, and judged.

python -m benchmarks.pretrained [NAME ...]

The judging that is timed is `oracle.assert_accurate(model(x), model, x)`, which imports the model
too. The result of `cpu` must then pass the same test, and one that is 0.5% too large must fail it.
The models need the package transformers, and are downloaded on first use.
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator

import torch
import transformers

import accy
import oracle
from accy.interop.pytorch.nesting import map_tensors
from reports import Report

_MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "ResNet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
}
_TOKENS = 128
_SECONDS = 30


@contextlib.contextmanager
def _timed(step: str, times: dict[str, float]) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    times[step] = time.perf_counter() - wall
    print(f"  {step:<20}{times[step]:6.1f} s, CPU {time.process_time() - cpu:5.1f} s", flush=True)


def measure(name: str) -> bool:
    """Print the times and verdicts of one model, and return whether all are as they should be."""
    path, loader = _MODELS[name]
    model = getattr(transformers, loader).from_pretrained(path)
    torch.manual_seed(0)
    is_visual = model.main_input_name == "pixel_values"
    x = torch.randn(1, 3, 224, 224) if is_visual else torch.randint(1000, 20000, (1, _TOKENS))
    with torch.no_grad():
        eager = model(x)
    print(f"{path}, on {list(x.shape)}", flush=True)
    times: dict[str, float] = {}
    with _timed("assert_accurate", times):
        report = oracle.assert_accurate(eager, model, x)
    print("    passed", *report.notes, sep="\n    ")
    with _timed("from_torch", times):
        program = accy.from_torch(model, x)
    with _timed("compile and run", times):
        on_cpu = accy.compile(program, "cpu")(x)

    def judged(step: str, result: object) -> Report:
        with _timed(step, times):
            report = oracle.check(model, subject=lambda _: result, inputs=[x], standard="accuracy")
        print(f"    {report.summary}", flush=True)
        return report

    right = judged("cpu's result", on_cpu)
    wrong = judged("0.5% too large", map_tensors(lambda y: y * 1.005, eager))
    return right.ok and bool(wrong.findings) and times["assert_accurate"] < _SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(_MODELS)}; all by default")
    names = parser.parse_args().names or list(_MODELS)
    if unknown := [name for name in names if name not in _MODELS]:
        parser.error(f"no model is called {unknown[0]}")
    transformers.logging.disable_progress_bar()
    missed = [name for name in names if not measure(name)]
    sys.exit(f"wrong or slow: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
