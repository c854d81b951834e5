"""Forms for mbarriers, bulk copies, clusters, `wgmma` and clocks, with the waits that they need."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from accy.ir import WARP
from fakegpu.emulator.instructions.bulk_copies import REDUCTIONS
from fakegpu.emulator.instructions.fragments import ELEMENT_BITS
from fakegpu.emulator.instructions.mma import KIND_OF
from fakegpu.emulator.tensor_maps import ELEMENT_TYPES
from oracle.qualify.form import Form, registers

# `maps` has a tensor map for each block of the largest table of operands.
_DECLARATIONS = """.shared .align 1024 .b8 tile[20480];
.shared .align 128 .b8 edited[128];
.shared .align 8 .b64 barrier;
.global .align 128 .b8 maps[8192];
"""
# `%cell` is the address of the lane's 16 bytes of `tile`.
_START = """.reg .pred %first, %p; .reg .b32 %cell, %r<4>; .reg .b64 %x<4>;
\tsetp.eq.u32 %first, %lane, 0; mov.u32 %cell, tile; mad.lo.u32 %cell, %lane, 16, %cell;
\tcvta.to.global.u64 %x0, %own; cvta.to.global.u64 %x1, %row;"""
_SIGNAL = "mbarrier::complete_tx::bytes"
_CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
_PUBLISH = "fence.proxy.async; bar.sync 0;"
_FINISH = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; bar.sync 0;"
_WAIT = "again: mbarrier.test_wait.parity.shared.b64 %p, [barrier], 0; @!%p bra again;"
_SWIZZLES = (16, 32, 64, 128)


def asynchronous_forms() -> list[Form]:
    copies = *_bulk(), *_tensors(), *_between_blocks()
    return [*_mbarriers(), *copies, *_warpgroup_products(), *_clocks(), _registers(), _grid()]


def _form(
    name: str, results: tuple[str, ...], operands: tuple[str, ...], *code: str, **shape: Any
) -> Form:
    """`name` is an opcode, and perhaps some words about its operands."""
    return Form(name, results, operands, "\n\t".join([_START, *code]), True, _DECLARATIONS, **shape)


def _expect(nbytes: int) -> str:
    return (
        f"@%first mbarrier.init.shared.b64 [barrier], 1; {_PUBLISH} "
        f"@%first mbarrier.arrive.expect_tx.shared.b64 _, [barrier], {nbytes};"
    )


def _mbarriers() -> Iterator[Form]:
    """Each lane has a barrier at `%r0`, which awaits `%r1` arrivals: from 2 to 257."""
    start = (
        "mov.u32 %r0, slots; mad.lo.u32 %r0, %lane, 8, %r0; and.b32 %r1, %a0, 255; "
        "add.u32 %r1, %r1, 2; mbarrier.init.shared.b64 [%r0], %r1;"
    )
    for arrive in ("arrive", "arrive_drop"):
        opcode = f"mbarrier.{arrive}.noComplete.shared.b64"
        yield _form(
            opcode,
            ("u32", "pred", "u32"),
            ("b32",),
            start,
            f"sub.u32 %r1, %r1, 1; {opcode} %x2, [%r0], %r1; mbarrier.pending_count.b64 %d0, %x2;",
            "mbarrier.test_wait.shared.b64 %d1, [%r0], %x2; mbarrier.arrive.shared.b64 %x2, [%r0];",
            "again: mbarrier.test_wait.shared.b64 %p, [%r0], %x2; @!%p bra again;",
            # One arrival is left after a drop, and that would complete the phase.
            "mov.u32 %d2, 1;"
            if arrive == "arrive_drop"
            else f"{opcode} %x2, [%r0], 1; mbarrier.pending_count.b64 %d2, %x2;",
        )
    yield _form(
        opcode := "mbarrier.complete_tx.relaxed.cta.shared.b64",
        ("pred", "pred"),
        ("b32",),
        start,
        "mbarrier.expect_tx.relaxed.cta.shared.b64 [%r0], 48;",
        f"mbarrier.arrive.shared.b64 _, [%r0], %r1; {opcode} [%r0], 32;",
        "mbarrier.test_wait.parity.shared.b64 %d0, [%r0], 0;",
        f"mbarrier.test_wait.parity.shared.b64 %d1, [%r0], 1; {opcode} [%r0], 16;",
        "again: mbarrier.try_wait.parity.shared.b64 %p, [%r0], 0; @!%p bra again;",
    )
    yield _form(
        opcode := "cp.async.mbarrier.arrive.noinc.shared.b64",
        ("b64",),
        ("b64",),
        f"@%first mbarrier.init.shared.b64 [barrier], {WARP}; bar.sync 0;",
        f"cp.async.ca.shared.global [%cell], [%x1], 8; {opcode} [barrier]; {_WAIT}",
        "xor.b32 %cell, %cell, 16; ld.shared.b64 %d0, [%cell];",
    )


def _reductions(space: str) -> Iterator[tuple[str, str, int]]:
    """The modifiers, the type and the width of each."""
    for name, types in REDUCTIONS[space].items():
        for type in types:
            noftz = ".noftz" * (name == "add" and type in ("f16", "bf16"))
            yield f"{name}{noftz}.{type}", type, ELEMENT_BITS[type]


def _bulk() -> Iterator[Form]:
    yield _form(
        opcode := f"cp.async.bulk.shared::cluster.global.{_SIGNAL}",
        ("b64",) * 2,
        ("b64",) * 2,
        f"{_expect(512)} @%first {opcode} [tile], [%x1], 512, [barrier]; {_WAIT}",
        "ld.shared.v2.b64 {%d0, %d1}, [%cell];",
    )
    for modifiers, type, bits in [("", "b64", 64), *_reductions("global")]:
        opcode = "cp.async.bulk.global.shared::cta.bulk_group"
        opcode = f"cp.reduce{opcode[2:]}.{modifiers}" if modifiers else opcode
        yield _form(
            opcode,
            (type,),
            (type,) * 2,
            "mov.u32 %cell, tile; mad.lo.u32 %cell, %lane, 8, %cell; st.shared.b64 [%cell], 0;",
            f"st.global.b{bits} [%x0], %a0; st.shared.b{bits} [%cell], %a1; {_PUBLISH}",
            f"@%first {opcode} [%x0], [tile], 256; {_FINISH} ld.global.b{bits} %d0, [%x0];",
        )


def _made_map(base: str, pitch: int, type: str, box: tuple[int, int], **fields: int) -> str:
    """It leaves `%x2` pointing at a map of 30 rows, each one element short of `pitch` bytes."""
    width = 8 * pitch // ELEMENT_BITS[type.partition(".")[0]] - 1
    values: list[tuple[str, object]] = [
        *{"rank": 1, "elemtype": ELEMENT_TYPES.index(type), **fields}.items(),
        ("global_address", base),
        ("global_stride", f"0, {pitch}"),
    ]
    step = fields.get("element_stride", 1)
    values = [each for each in values if each[0] != "element_stride"]
    for name, pair in ("global_dim", (width, 30)), ("box_dim", box), ("element_stride", (1, step)):
        values += [(name, f"{axis}, {value}") for axis, value in enumerate(pair)]
    edits = (
        f"@%first tensormap.replace.tile.{name}.shared::cta.b1024"
        f".b{64 if name in ('global_address', 'global_stride') else 32} [edited], {value};"
        for name, value in values
    )
    lines = [
        "mov.u32 %r0, edited; mad.lo.u32 %r0, %lane, 4, %r0; st.shared.b32 [%r0], 0; bar.sync 0;",
        *edits,
        "bar.sync 0; mov.u64 %x2, maps; mov.u32 %r0, %ctaid.x; mad.wide.u32 %x2, %r0, 128, %x2;",
        "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        " [%x2], [edited], 128;",
        "cvta.global.u64 %x2, %x2; fence.proxy.tensormap::generic.acquire.gpu [%x2], 128;",
    ]
    return "\n\t".join(lines)


def _tensors() -> Iterator[Form]:
    """A warp's rows of operands or results are the tensor, and each box of 512 bytes leaves it."""
    cases = [("u16", span, {"swizzle_mode": i}) for i, span in enumerate(_SWIZZLES)]
    cases += [(type, 32, {"fill_mode": 1}) for type in ("f16", "bf16", "f32", "f64")]
    cases += [(type, 32, {}) for type in ("f32.ftz", "tf32", "tf32.ftz")]
    cases += [("u32", 32, {"element_stride": 3})]
    for type, span, fields in cases:
        opcode = f"cp.async.bulk.tensor.2d.shared::cluster.global.{_SIGNAL}"
        size, rows = ELEMENT_BITS[type.partition(".")[0]] // 8, 512 // span
        box = span // size, rows * fields.get("element_stride", 1)
        corner = f"{(128 - span // 32 * 16 - 16) // size}, {-1 if rows > 8 else 31 - rows}"
        yield _form(
            " ".join([opcode, type, *(f"{name}={value}" for name, value in fields.items())]),
            ("b64",) * 2,
            ("b64",) * 16,
            _made_map("%x1", 128, type, box, **fields),
            f"{_expect(512)} @%first {opcode} [tile], [%x2, {{{corner}}}], [barrier]; {_WAIT}",
            "ld.shared.v2.b64 {%d0, %d1}, [%cell];",
        )
    for name, type in ("", "u32"), ("add", "f32"), ("max", "s32"):
        opcode = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"
        opcode = f"cp.reduce{opcode[2:]}.{name}" if name else opcode
        yield _form(
            f"{opcode} {type}",
            (type,) * 4,
            (type,) * 8,
            _made_map("%x0", 32, type, (8, 16), swizzle_mode=1),
            *(f"st.global.b32 [%x0+{8 * i}], %a{i};" for i in range(4)),
            f"st.shared.v4.b32 [%cell], {{{registers('a', 4, 4)}}}; {_PUBLISH}",
            f"@%first {opcode} [%x2, {{0, 16}}], [tile]; {_FINISH}",
            *(f"ld.global.b32 %d{i}, [%x0+{8 * i}];" for i in range(4)),
        )


def _between_blocks() -> Iterator[Form]:
    """Each block has `%a0` in its cell and `%a1` 512 bytes on. Block 1 sends to block 0."""

    def form(opcode: str, type: str, nbytes: int, send: str) -> Form:
        bits = ELEMENT_BITS[type]
        return _form(
            opcode,
            (type,),
            (type,) * 2,
            "st.shared.v2.b64 [%cell], {0, 0}; st.shared.v2.b64 [%cell+512], {0, 0};",
            f"st.shared.b{bits} [%cell], %a0; st.shared.b{bits} [%cell+512], %a1;",
            f"{_expect(nbytes)} {_CLUSTER_SYNC}",
            "mapa.shared::cluster.u32 %r0, %cell, 0; mapa.shared::cluster.u32 %r1, barrier, 0;",
            "getctarank.shared::cluster.u32 %r2, %cell; setp.eq.u32 %p, %r2, 0; @%p bra receive;",
            f"{send} {_CLUSTER_SYNC} ret;",
            f"receive: {_WAIT} {_CLUSTER_SYNC} ld.shared.b{bits} %d0, [%cell];",
            blocks=2,
        )

    for opcode, send in [
        ("st.shared::cluster.b32", "[%r0], %a1;"),
        ("atom.shared::cluster.add.u32", "%r3, [%r0], %a1;"),
    ]:
        yield form(opcode, "b32", 0, f"{opcode} {send}")
    opcode = f"cp.async.bulk.shared::cluster.global.{_SIGNAL}.multicast::cluster"
    yield form(opcode, "b64", 512, f"@%first {opcode} [tile], [%x1], 512, [barrier], 1;")
    for modifiers, type, bits in [("", "b64", 64), *_reductions("shared::cluster")]:
        opcode = f"cp.async.bulk.shared::cluster.shared::cta.{_SIGNAL}"
        opcode = f"cp.reduce{opcode[2:]}.{modifiers}" if modifiers else opcode
        yield form(opcode, type, 512, f"@%first {opcode} [%r0], [tile+512], 512, [%r1];")
        opcode = f"red.async.relaxed.cluster.shared::cluster.{_SIGNAL}.{modifiers}"
        opcode = opcode if modifiers else f"st.async.shared::cluster.{_SIGNAL}.{type}"
        yield form(opcode, type, 4 * bits, f"{opcode} [%r0], %a1, [%r1];")


def _clocks() -> Iterator[Form]:
    """Only their order is comparable: a clock advances, and never goes back."""
    for clock in "%clock64", "%globaltimer":
        yield _form(
            f"mov.u64 {clock}",
            ("pred",),
            ("b32",),
            f"mov.u64 %x2, {clock}; again: mov.u64 %x3, {clock};",
            "setp.eq.u64 %p, %x3, %x2; @%p bra again; setp.gt.u64 %d0, %x3, %x2;",
        )


def _registers() -> Form:
    """A value outlasts giving registers up and taking them back."""
    return _form(
        "setmaxnreg.dec.sync.aligned.u32",
        ("b32",),
        ("b32",),
        "setmaxnreg.dec.sync.aligned.u32 40; bar.sync 0; setmaxnreg.inc.sync.aligned.u32 64;",
        "mov.b32 %d0, %a0; mov.u32 %r0, %tid.x; setp.ge.u32 %p, %r0, 32; @%p ret;",
        threads=4 * WARP,
        tuning=f".maxntid {4 * WARP}\n.maxnreg 64\n",
    )


def _grid() -> Form:
    """Blocks swap words across a barrier in the workspace of a cooperative launch.

    Their additions to its second word sum to 2^31, so its top bit flips when the last arrives.
    """
    form = _form(
        "atom.add.release.gpu.u32 grid barrier",
        ("b32",),
        ("b32",),
        "mov.u64 %x2, maps; mad.wide.u32 %x3, %word, 4, %x2; st.global.b32 [%x3], %a0; bar.sync 0;",
        "@!%first bra met; mov.u32 %r0, %envreg2; mov.u32 %r1, %envreg1; mov.b64 %x3, {%r0, %r1};",
        "mov.u32 %r0, %nctaid.x; sub.u32 %r0, 0x80000001, %r0; mov.u32 %r1, %ctaid.x;",
        "setp.eq.u32 %p, %r1, 0; selp.u32 %r0, %r0, 1, %p;",
        "atom.add.release.gpu.u32 %r0, [%x3+4], %r0;",
        "again: ld.acquire.gpu.u32 %r1, [%x3+4]; xor.b32 %r1, %r1, %r0;",
        "setp.ge.s32 %p, %r1, 0; @%p bra again;",
        f"met: bar.sync 0; mov.u32 %r0, %nctaid.x; mad.lo.u32 %r0, %r0, {WARP}, -1;",
        "sub.u32 %r0, %r0, %word; mad.wide.u32 %x3, %r0, 4, %x2; ld.global.b32 %d0, [%x3];",
    )
    # With little shared memory, even the smallest GPU holds all the blocks at once.
    return replace(form, declarations=_DECLARATIONS.replace("tile[20480]", "tile[512]"))


def _warpgroup_products() -> Iterator[Form]:
    """Every pair of types from each source, and on f16 every layout."""
    spans = itertools.cycle(_SWIZZLES)
    for a in ("f16", "bf16", "tf32", "e4m3", "e5m2", "u8", "s8", "b1"):
        kind = KIND_OF[a]
        for b, total, is_held in itertools.product(kind.factors, kind.sums, (True, False)):
            suffix = ".and.popc" if a == "b1" else ".satfinite" * (total == "s32" and a == b)
            yield _warpgroup_product((total, a, b), suffix, 16, next(spans), is_held=is_held)
    for span in _SWIZZLES:
        yield _warpgroup_product(("f32", "f16", "f16"), "", 72, span, is_transposed=True)
        yield _warpgroup_product(("f32", "f16", "f16"), "", 8, span, is_negated=True)
    yield _warpgroup_product(("f32", "f16", "f16"), "", 8, 128, first_row=3)


def _warpgroup_product(
    types: tuple[str, str, str],
    suffix: str,
    width: int,
    span: int,
    *,
    is_held: bool = False,
    is_transposed: bool = False,
    is_negated: bool = False,
    first_row: int = 0,
) -> Form:
    """All four warps have the same registers. `tile` has their first four words, shuffled."""
    total, a, _ = types
    opcode = f"wgmma.mma_async.sync.aligned.m64n{width}k{256 // ELEMENT_BITS[a]}"
    opcode = f"{opcode}.{'.'.join(types)}{suffix}"
    word = {"f16": "f16x2", "bf16": "bf16x2", "tf32": "tf32"}.get(a, "b32")
    sums = ("f16x2",) * (width // 4) if total == "f16" else (total,) * (width // 2)
    # The two strides are 1,024 and 2,048 bytes, and the right operand starts 1,024 bytes on.
    descriptor = -_SWIZZLES.index(span) % 4 << 62 | first_row << 49 | 128 << 32 | 64 << 16
    immediates = ["1"] if total == "s32" else ["1", "-1" if is_negated else "1", "1"]
    immediates += [str(int(is_transposed))] * (2 - is_held) * (ELEMENT_BITS[a] == 16)
    flags = {"registers": is_held, "transposed": is_transposed, "negated": is_negated}
    words = [f"span={span}", *(x for x in flags if flags[x]), *["offset"] * bool(first_row)]
    left = f"{{{registers('a', 0, 4)}}}" if is_held else "%x2"
    return _form(
        " ".join([opcode, *words]),
        sums,
        (word,) * 4 + sums,
        "mov.u32 %r0, %tid.x; setp.lt.u32 %p, %r0, 32; mov.u32 %r3, tile;",
        f"@%p st.shared.v4.b32 [%cell+19456], {{{registers('a', 0, 4)}}}; bar.sync 0;",
        "fill: mul.lo.u32 %r1, %r0, %r0; mul.lo.u32 %r1, %r1, 0x9E3779B1; shr.u32 %r1, %r1, 25;",
        "mad.lo.u32 %r1, %r1, 4, %r3; ld.shared.b32 %r1, [%r1+19456];",
        "mad.lo.u32 %r2, %r0, 4, %r3; st.shared.b32 [%r2], %r1;",
        f"add.u32 %r0, %r0, 128; setp.lt.u32 %p, %r0, 4864; @%p bra fill; {_PUBLISH}",
        "bfe.u32 %r3, %r3, 4, 14; cvt.u64.u32 %x2, %r3;",
        f"add.u64 %x2, %x2, {descriptor + 8 * first_row:#x}; add.u64 %x3, %x2, 64;",
        *(f"mov.b32 %d{i}, %a{4 + i};" for i in range(len(sums))),
        "wgmma.fence.sync.aligned;",
        f"{opcode} {{{registers('d', 0, len(sums))}}}, {left}, %x3, {', '.join(immediates)};",
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
        # The warps take turns to give their results.
        "mov.u32 %r0, %tid.x; mov.u32 %r1, %ctaid.x; shr.u32 %r0, %r0, 5; and.b32 %r1, %r1, 3;",
        "setp.ne.u32 %p, %r0, %r1; @%p ret;",
        threads=4 * WARP,
    )
