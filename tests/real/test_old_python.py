"""A repro.py runs on the oldest Python that it promises. It needs `python3.8` on the PATH."""

import shutil
import subprocess

import pytest

from tests.support import TOGETHER
from tests.test_repro_runtime import every_kind_of_script


@pytest.mark.skipif(not shutil.which("python3.8"), reason="python3.8 is not installed")
def test_every_kind_of_script_runs_on_python_3_8(sim):
    url = sim(**TOGETHER).url
    for path in every_kind_of_script():
        if "grpclib" in path.read_text():  # it would need another port
            continue
        done = subprocess.run(["python3.8", path, url], capture_output=True, text=True, timeout=120)
        # Some of them send a chat body to another route, so any verdict will do. A fault of the script will not.
        assert done.stderr == ""
        assert done.stdout.startswith(("Reproduced", "Not reproduced", "Cannot tell")), done.stdout
        assert "could not run" not in done.stdout
