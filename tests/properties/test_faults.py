import numpy as np
import pytest

import accy
from accy.ir import AccyError
from accy.passes.pipeline import DEFAULT
from properties import faults
from properties.faults import FAULTS, Edit, Kind, PlantedFault

SHIPPED_BY_REAL_COMPILERS = [
    *("NaN lost", "signed zero", "unsound rewrite", "cast pair removed", "double rounding"),
    *("wrong tie or mode", "excess precision", "unasked contraction", "subnormal flush"),
    *("float to integer", "division and shift edges", "narrow wrap skipped", "32-bit offsets"),
    *("vector tail", "reduction init", "scatter duplicates", "buffer reused too early"),
    *("loop-carried swap", "missing barrier", "large arguments", "pow special cases"),
    "wrong gradient",
]


def test_there_is_a_fault_of_every_kind_that_real_compilers_have_shipped():
    assert {fault.kind for fault in FAULTS.values()} >= {*SHIPPED_BY_REAL_COMPILERS}


def test_there_are_faults_in_every_stage_transform_and_back_end():
    assert {fault.stage for fault in FAULTS.values()} == {*DEFAULT, "jvp", "grad", "vmap"}
    assert {fault.device for fault in FAULTS.values() if fault.stage == "emit"} == {"cpu", "emu"}


def test_there_are_at_least_fifty_faults_and_no_two_share_a_name():
    modules = faults.transforms, faults.passes, faults.schedules, faults.expansions, faults.backends
    assert len(FAULTS) == sum(len(module.FAULTS) for module in modules) >= 50


@pytest.mark.parametrize("name", [n for n, f in FAULTS.items() if isinstance(f.change, Edit)])
def test_an_edit_still_finds_its_place_in_the_source(name):
    """If this fails after a change to accy, bring the edit up to date in properties/faults."""
    edit = FAULTS[name].change
    assert edit.old != edit.new
    with edit.applied():
        pass


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Edit("expand.exact:vanished", "a", "b"), "has no expand.exact:vanished"),
        (Edit("expand.vanished:neg", "a", "b"), "has no expand.vanished:neg"),
        (Edit("expand.exact:neg", "vanished", "b"), "0 times"),
        (Edit("expand.exact:neg", "x.format", "b"), "2 times"),
    ],
)
def test_an_edit_with_no_single_place_is_an_error(edit, message):
    fault = PlantedFault("stale", "expand", Kind.OTHER, edit)
    with pytest.raises(AccyError, match=message) as raised, fault.applied():
        pass
    assert raised.value.kind == "stale_fault"


def test_a_fault_is_only_in_its_own_pipeline():
    program = accy.trace(accy.round, accy.spec(accy.f32, i=1))
    below_half = np.nextafter(np.float32([0.5]), np.float32(0))
    pipelines = FAULTS["round-adds-a-half"].pipeline(), DEFAULT
    results = [accy.compile(program, "cpu", pipeline=each)(below_half) for each in pipelines]
    assert [x.item() for x in results] == [1, 0]
