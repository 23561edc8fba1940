"""What the fork server does once, so that no simulator or command that is forked from it has to."""

import gc
from importlib import import_module

from loadgen.report import html

# Those that loadgen and its libraries import only on first use are among them.
_SLOW_IMPORTS = [
    "anyio._backends._asyncio",
    "loadgen.cli.demo",
    "loadgen.cli.inspection",
    "loadgen.cli.flags",
    "loadgen.cli.main",
    "loadgen.commands.table",
    "loadgen.sim.serve",
    "plotly",
    "prometheus_client.parser",
    "pydantic.type_adapter",
    "typer.rich_utils",
    "uvloop",
]

for name in _SLOW_IMPORTS:
    import_module(name)
for name in html._environment.list_templates(extensions=["html"]):
    html._environment.get_template(name)
gc.freeze()  # a pass of the collector would make each fork copy all of this
