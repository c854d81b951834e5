"""What the fuzz targets share: damaged samples for Hypothesis, and the run under atheris.

A target is a module here with `read(data: bytes)`, which raises on anything but success or a clear
AccyError. `python -m tests.fuzz.NAME -max_total_time=600` fuzzes it. The corpus, and any input that
fails, stay in `accy-fuzz/NAME` in the temporary folder, so a second run goes on from the first.
"""

import gc
import random
import re
import sys
import tempfile
from pathlib import Path
from types import FunctionType

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_NUMBER = re.compile(rb"(?<![\w%])-?\d+(?:\.\d+)?")
_TOKEN = re.compile(rb"[\w%$.]+\s*|.\s*", re.DOTALL)
_ODD_NUMBERS = [
    *(b"%d" % n for n in (0, 1, -1, 3, 255, 65_536, 2**31, 2**32, 10**12, 2**63, -(2**63), 2**64)),
    *(b"0.5", b"-0", b"007", b"1e999", b"inf", b"nan", b"0x", b"0xffffffffffffffffff", b"9" * 5000),
]
_STRAYS = [
    *(bytes([byte]) for byte in b"\0\r\n\t\x1b\x80\xff\"'\\#%@,;:=-()[]{}<>"),
    *(text.encode() for text in "\N{BYTE ORDER MARK}\N{LINE SEPARATOR}\N{SUPERSCRIPT TWO}λ名🙂"),
]
_MOST_DAMAGES = 3


def quick(examples=200):
    """Settings for a property test that is the same on every run."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def damaged(samples):
    """A strategy for one of `samples`, which are bytes, with a few things wrong in it."""
    # Hypothesis favours small numbers, which would put most damage in the first line.
    randoms = st.integers(0, 2**32).map(random.Random)
    return randoms.map(lambda rng: _damage(rng.choice(samples), rng))


def fuzz(read, samples, *prefixes):
    """Runs `read` under atheris, guided by the loaded modules whose names start with a prefix."""
    import atheris

    def mutate(data, most_bytes, seed):
        rng = random.Random(seed)
        if rng.random() < 0.5:
            return atheris.Mutate(data, most_bytes)
        return _damage(data, rng)[:most_bytes]

    for function in _functions_of(prefixes):
        atheris.instrument_func(function)
    folder = Path(tempfile.gettempdir(), "accy-fuzz", Path(sys.argv[0]).stem)
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(samples):
        (corpus / f"sample-{number}").write_bytes(sample)
    defaults = ["-timeout=60", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], *defaults, str(corpus), *sys.argv[1:]], read, custom_mutator=mutate)
    atheris.Fuzz()


def _functions_of(prefixes):
    """One for each piece of code. Nested functions are instrumented with the one around them."""
    return [
        found
        for found in gc.get_objects()
        if type(found) is FunctionType
        and (found.__module__ or "").startswith(prefixes)
        and found.__code__.co_filename == found.__globals__.get("__file__")
        and "<locals>" not in found.__code__.co_qualname
    ]


def _damage(data, rng):
    for _ in range(rng.randint(1, _MOST_DAMAGES)):
        if data:
            data = rng.choice(_DAMAGES)(data, rng)
    return data


def _truncate(data, rng):
    return data[: rng.randrange(len(data))]


def _disorder_lines(data, rng):
    return _disorder(data.splitlines(keepends=True), rng)


def _disorder_tokens(data, rng):
    return _disorder(_TOKEN.findall(data), rng)


def _disorder(parts, rng):
    here, there = rng.randrange(len(parts)), rng.randrange(len(parts))
    match rng.choice(["delete", "duplicate", "swap", "replace"]):
        case "delete":
            del parts[here]
        case "duplicate":
            parts.insert(here, parts[here])
        case "swap":
            parts[here], parts[there] = parts[there], parts[here]
        case "replace":
            parts[here] = parts[there]
    return b"".join(parts)


def _odd_number(data, rng):
    start, end = rng.choice([match.span() for match in _NUMBER.finditer(data)] or [(0, 0)])
    return data[:start] + rng.choice(_ODD_NUMBERS) + data[end:]


def _stray_bytes(data, rng):
    at = rng.randrange(len(data))
    stray = rng.choice([rng.choice(_STRAYS), rng.randbytes(1)])
    return data[:at] + stray + data[at + rng.randint(0, 1) :]


_DAMAGES = [_truncate, _disorder_lines, _disorder_tokens, _odd_number, _stray_bytes]
