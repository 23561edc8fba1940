"""Which code is measured: this checkout, or another commit of it."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def find_commit(revision: str) -> str | None:
    """Return the commit's short hash, or None if git does not know it."""
    command = ["git", "rev-parse", "--verify", "--quiet", "--short", "--end-of-options", f"{revision}^{{commit}}"]
    found = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if found.returncode != 0:
        return None
    return found.stdout.strip()


def export(commit: str) -> Path:
    """Unpack the commit below the current folder, and get it ready to be measured."""
    root = Path(f"commit-{commit}").resolve()
    root.mkdir(exist_ok=True)
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-xf", "-"], cwd=root, input=archive.stdout, check=True)
    make_ready(root)
    return root


def variables(root: Path) -> dict[str, str]:
    """Return the environment that makes Python take loadgen from `root`, ahead of the installed one."""
    return {"PYTHONPATH": str(root)}


def make_ready(root: Path) -> None:
    """Guard against two false results: timing the installed code instead, and timing the compiler."""
    package = root / "loadgen"
    imported = Path(_python(root, "-c", "import loadgen; print(loadgen.__file__)"))
    if imported.parent != package:
        raise SystemExit(f"Python takes loadgen from {imported.parent}, not from {package}.")
    _python(root, "-m", "compileall", "-q", str(package))


def _python(root: Path, *arguments: str) -> str:
    environment = os.environ | variables(root)
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True).strip()
