"""The templates of a reproducer's files. Each escapes its own values, since none is HTML."""

import shlex
from functools import cache
from typing import TYPE_CHECKING

from loadgen.report.exports.markdown import escaped, fenced
from loadgen.report.repro.literals import literal

if TYPE_CHECKING:
    import jinja2


@cache
def template(name: str) -> "jinja2.Template":
    return _environment().get_template(name)


@cache
def _environment() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("loadgen.report"),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"py": literal, "sh": shlex.quote, "md": escaped, "fenced": fenced}
    return environment
