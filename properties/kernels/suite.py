"""From a drawn recipe to a kernel, its launch and its inputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st
from numpy.random import Generator

from accy import kernel as k
from accy.ir import Array, Format, Type, u32
from properties import values
from properties.cases import Case, InputSet
from properties.choices import Chooser, mostly
from properties.generation import generate, seeds
from properties.kernels import arithmetic, collectives, control, memory, tiles
from properties.kernels.writer import FORMAT_SETS, Recipe, Tally, Team, Window, Writer
from properties.launches import Launch

BATCHES = 24
_BATCH_SIZE = 8
_TILES_IN_A_BATCH = 2
_TALLY_SIZE = 5

_BLOCKS = (
    *((threads, 1, 1) for threads in (1, 1, 2, 7, 31, 32, 32, 33, 40, 64, 64, 65, 96, 100, 128)),
    *((8, 4, 1), (5, 7, 1), (16, 3, 1), (1, 33, 1), (4, 4, 4), (3, 5, 3), (2, 1, 20), (7, 3, 5)),
)
_GRIDS = ((1, 1, 1), (2, 1, 1), (3, 1, 1), (5, 1, 1), (2, 2, 1), (1, 3, 1), (1, 1, 2), (2, 1, 3))


_recipes = st.builds(
    Recipe,
    grid=st.sampled_from(_GRIDS),
    block=st.sampled_from(_BLOCKS),
    formats=FORMAT_SETS,
    lanes=st.sampled_from((0, 0, 0, 1, 2, 2, 3, 4, 4, 5, 8, 16)),
    size=st.sampled_from(range(4, 19)),
    statements=mostly(
        arithmetic.STATEMENTS, (*control.STATEMENTS, *memory.STATEMENTS, *collectives.STATEMENTS)
    ),
    seed=seeds,
)


def _launch(recipe: Recipe) -> Launch:
    chooser = Chooser(recipe.seed + 1)
    tallied = chooser.pick(memory.ATOMIC_FORMATS)
    buffers: dict[str, Type | Array] = {
        "digest": np.zeros(recipe.all_threads, u32.dtype),
        "tally": chooser.array(values.small_integers, Type(tallied, (_TALLY_SIZE,))),
        **{f"own_{f}": Type(f, (recipe.all_threads * recipe.cells,)) for f in recipe.formats},
    }
    outputs = list(range(len(buffers)))
    buffers |= {f"table_{f}": Type(f, (memory.TABLE_SIZE,)) for f in recipe.formats}
    buffers["published"] = np.zeros(math.prod(recipe.grid), u32.dtype)
    buffers["arrivals"] = np.zeros(1, u32.dtype)
    scalars = {"key": Type(u32), "scalar": Type(chooser.pick(recipe.formats))}
    params = [
        k.buffer(x.format if isinstance(x, Type) else x.dtype, chooser.pick((None, x.size)))
        for x in buffers.values()
    ]
    shared_bytes = 0

    def body(*args: k.Buffer | k.Value) -> None:
        nonlocal shared_bytes
        digest, tally, *windows, published, arrivals = (x for x in args if isinstance(x, k.Buffer))
        key, scalar = (x for x in args if isinstance(x, k.Value))
        writer = Writer(recipe, digest)
        scope, count = writer.scope, len(recipe.formats)
        base = writer.global_rank * recipe.cells
        scope.windows += [Window(x, recipe.cells, base, is_writable=True) for x in windows[:count]]
        scope.windows += [Window(table, memory.TABLE_SIZE) for table in windows[count:]]
        scope.tallies.append(
            Tally(tally, _TALLY_SIZE, chooser.pick(memory.commuting_kinds(tallied)))
        )
        scope.agreed.append((Team.BLOCK, key + writer.block_rank))
        writer.keep(scalar)
        writer.statements(recipe.size)
        if writer.chance(0.1):
            collectives.hand_off(writer, published, arrivals)
        writer.digest(scope.values)
        shared_bytes = writer.shared_bytes

    kernel = k.define(*params, *scalars.values(), name=f"kernel_{recipe.seed:016x}")(body)
    return Launch(
        replace(kernel, param_names=(*buffers, *scalars)),
        grid=recipe.grid,
        block=recipe.block,
        args=[*buffers.values(), *scalars.values()],
        outputs=outputs,
        shared_bytes=shared_bytes,
    )


def _fill(rng: Generator, format: Format, count: int) -> Array:
    """Mostly moderate values, so that not every result is NaN."""
    moderate = values.full_precision(rng, format, count)
    return np.where(rng.random(count) < 0.75, moderate, values.mixed(rng, format, count))


def _case(recipe: Recipe | tiles.TileRecipe) -> Case:
    launch = _launch(recipe) if isinstance(recipe, Recipe) else tiles.launch(recipe)
    rng = np.random.default_rng(recipe.seed)
    arrays = (_fill(rng, p.format, math.prod(p.shape)).reshape(p.shape) for p in launch.inputs)
    return Case(launch.name, launch, (InputSet("mixed", tuple(arrays)),))


kernel_cases = _recipes.map(_case)


def cases(seed: int, batch: int) -> Iterator[Case]:
    yield from map(_case, generate(_recipes, _BATCH_SIZE, "kernels", seed, batch))
    yield from tile_cases(seed, batch)


def repeatable_tile_cases(seed: int) -> Iterator[Case]:
    """Tile kernels, without end, whose bits are the same whichever compiler lowers them."""
    every = (case for batch in itertools.count() for case in tile_cases(seed, batch))
    return (case for case in every if tiles.is_repeatable(case.function))


def tile_cases(seed: int, batch: int) -> Iterator[Case]:
    """The tile kernels that end a batch."""
    return map(_case, generate(tiles.recipes, _TILES_IN_A_BATCH, "tiles", seed, batch))
