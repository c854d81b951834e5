from contextlib import nullcontext

import reports
from oracle.cli.cases import lacks_reference
from oracle.executors.device import DeviceExecutor
from oracle.executors.registry import Panel
from oracle.judge import Fault, FaultError
from oracle.qualify import cubins
from reports.model import Tally


def test_a_cubin_that_differs_is_a_finding_which_no_replay_can_clear(monkeypatch, tmp_path):
    def differ(launch, gpu, inputs):
        raise FaultError(Fault("wrong_value", "tileiras", "wrong value", launch.name))

    gpu = DeviceExecutor("emu", name="cuda")
    monkeypatch.setattr(cubins, "CudaDevice", type(gpu.device))
    monkeypatch.setattr(cubins, "_compare", differ)
    (probe,) = cubins.CubinsUnit(seed=0, count=1).trials()
    report = probe(Panel.of([gpu]), lambda executor, phase: nullcontext())
    assert report.executors == {"cuda": Tally(failed=1)}
    reports.write(report, tmp_path)
    (saved,) = reports.read(tmp_path).findings
    assert lacks_reference(saved)
