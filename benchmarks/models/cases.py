"""Which models are measured, and at what sizes."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

MODELS = "gpt2-block", "llama-block", "distilgpt2", "decoding", "resnet18", "mobilenet-block"
MODES = "forward", "training"
SIZES = "usual", "odd"


@dataclass(frozen=True)
class Case:
    """A training step gives the loss, every weight's gradient and batch norm's new statistics.

    `extent` is the tokens of a sequence, or an image's height and width. `depth` counts a
    transformer's blocks, or those in each stage of a ResNet. `classes` is also the vocabulary.
    """

    model: str
    batch: int
    extent: tuple[int, ...]
    width: int
    hidden: int = 0
    heads: int = 0
    key_heads: int = 0
    depth: int = 1
    classes: int = 0
    mode: str = "forward"

    @property
    def is_training(self) -> bool:
        return self.mode == "training"

    @property
    def has_images(self) -> bool:
        return len(self.extent) == 2

    def __str__(self) -> str:
        channels = 3 if self.model == "resnet18" else self.width
        shape = "×".join(map(str, (self.batch, *self.extent, channels)))
        return f"{self.model} {self.mode}, {shape}"


_DISTILGPT2 = {"width": 768, "hidden": 3072, "heads": 12, "depth": 6, "classes": 50257}
_FORWARD = {
    "usual": (
        Case("gpt2-block", 2, (256,), 768, 3072, heads=12),
        Case("llama-block", 1, (512,), 1024, 2816, heads=16, key_heads=4),
        Case("distilgpt2", 1, (128,), **_DISTILGPT2),
        Case("decoding", 1, (128,), **_DISTILGPT2),
        Case("resnet18", 4, (224, 224), 64, depth=2, classes=1000),
        Case("mobilenet-block", 8, (56, 56), 24, 144),
    ),
    "odd": (
        Case("gpt2-block", 3, (167,), 793, 3067, heads=13),
        Case("llama-block", 1, (509,), 990, 2731, heads=15, key_heads=5),
        Case("distilgpt2", 1, (101,), **_DISTILGPT2),
        Case("decoding", 3, (101,), **_DISTILGPT2),
        Case("resnet18", 3, (199, 211), 64, depth=2, classes=1000),
        Case("mobilenet-block", 7, (53, 59), 27, 157),
    ),
}


def cases(
    models: Collection[str] = MODELS, modes: Collection[str] = MODES, sizes: Collection[str] = SIZES
) -> Iterator[Case]:
    """Decoding gives the last of its tokens, with the others cached. It has no training step."""
    for size in sizes:
        for case in _FORWARD[size]:
            for mode in modes if case.model in models else ():
                if (case.model, mode) != ("decoding", "training"):
                    yield replace(case, mode=mode)


def cut_down(case: Case) -> Case:
    """The same layers, small enough for the emulator. Odd sizes stay odd."""
    odd = case.extent[0] % 2
    if case.has_images:
        extent = ((34 if case.model == "resnet18" else 6) + odd,) * 2
        sizes = {"extent": extent, "width": 4, "hidden": 12 + odd}
    else:
        sizes = {"extent": (8 + odd,), "width": 16, "hidden": 32 + odd, "heads": 2, "key_heads": 1}
    return replace(case, batch=min(case.batch, 3), depth=1, classes=min(case.classes, 11), **sizes)
