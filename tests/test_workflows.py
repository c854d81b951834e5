import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.extras


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on the PATH")
def test_the_workflows_pass_actionlint():
    root = Path(__file__).parents[1]
    workflows = sorted(root.glob(".github/workflows/*.yml"))
    command = ["actionlint", "-config-file", root / ".github/actionlint.yaml", *workflows]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (len(workflows), done.returncode, done.stdout) == (2, 0, "")
