import subprocess
import sys
from pathlib import Path

import reports

PROGRAMS = Path(__file__).with_name("programs")


def accy(folder, *arguments):
    command = [sys.executable, "-m", "oracle", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=600)


def emulate(folder, *arguments):
    """The finished process, and its report."""
    done = accy(folder, "emulate", *arguments)
    assert (folder / "accy-report" / "report.json").exists(), done.stderr
    return done, reports.read(folder / "accy-report")


def assert_replays(folder, report):
    for finding in report.findings:
        done = accy(folder, "replay", folder / "accy-report" / report.case_folder(finding))
        assert done.returncode == 1, done.stdout + done.stderr
        assert finding.detail.splitlines()[0] in done.stdout
        assert "another signature" not in done.stdout
