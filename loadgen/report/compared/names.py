"""Short names that tell the runs of a comparison apart."""

import os
from collections.abc import Sequence
from pathlib import Path

from loadgen.text import printable

BEFORE_AND_AFTER = ("before", "after")


def names_of(folders: Sequence[Path]) -> list[str]:
    """As few of each path's last parts as it takes. A folder that is given twice gets its place too."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    names = [printable(_shortest(path, paths)) for path in paths]
    return [f"{name} #{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


def _shortest(path: Path, paths: list[Path]) -> str:
    others = [other for other in paths if other != path]
    for count in range(1, len(path.parts)):
        tail = path.parts[-count:]
        if all(other.parts[-count:] != tail for other in others):
            return "/".join(tail)
    return str(path)
