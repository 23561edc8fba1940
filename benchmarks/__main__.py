"""Run benchmarks on loopback, and print their tables as Markdown."""

import argparse
import os
import platform
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import finding, size, streams

parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
benchmarks = {
    "accuracy": lambda: streams.accuracy(arguments.cache.resolve() if arguments.peers else None),
    "scale": streams.scale,
    "open-loop": streams.open_loop,
    "long-prompts": size.long_prompts,
    "million": size.million,
    "trace": size.trace,
    "shrink": finding.shrink,
    "soak": finding.soak,
}
parser.add_argument("names", nargs="*", help=f"all, or some of: {', '.join(benchmarks)}. Default: the first three.")
parser.add_argument("--peers", action="store_true", help="Install aiperf and evalscope, and measure them too.")
parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/loadgen-bench", help="For the peers' venvs.")
arguments = parser.parse_args()
names = list(benchmarks) if arguments.names == ["all"] else arguments.names or list(benchmarks)[:3]
if unknown := set(names) - benchmarks.keys():
    parser.error(f"there is no benchmark {unknown.pop()}; choose from {', '.join(benchmarks)}")

print(f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}")
with TemporaryDirectory(prefix="loadgen-bench-") as folder, chdir(folder):
    for name in names:
        benchmarks[name]()
