"""Renders a document as report.html, one file that opens offline. Import it late, because Jinja2 is slow to load."""

import re
from importlib.resources import files

import jinja2
from markupsafe import Markup, escape

from loadgen.report.cells import FEW_SAMPLES, MARKS
from loadgen.report.charts.parts import DEFINITIONS
from loadgen.report.document import Detail, Document
from loadgen.text import one_line, printable
from loadgen.units import show_duration
from loadgen.version import __version__

_FACT_WIDTH = 1000


def as_html(document: Document) -> str:
    sections = document.sections_at(Detail.PAGE)
    charts = [chart for section in sections for chart in section.charts]
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8") if charts else ""
    return _environment.get_template("page.html").render(
        document=document,
        subject=_subject(document),
        sections=sections,
        figures={chart.id: {"data": chart.data, "layout": chart.layout} for chart in charts},
        plotly=Markup(plotly),
    )


def _subject(document: Document) -> str:
    """Return the line that says what was tested, and when."""
    parts = [f"loadgen {document.command}", " at ".join(filter(None, (document.model, document.url)))]
    if document.started:
        parts.append(f"{document.started[:16].replace('T', ' ')} UTC")
    if document.duration_s:
        parts.append(show_duration(document.duration_s))
    return " · ".join(filter(None, parts))


def _with_code(text: str) -> Markup:
    """Escape the text, and show what it has between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("loadgen.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters |= {"with_code": _with_code, "one_line": lambda text: one_line(text, _FACT_WIDTH)}
_environment.globals |= {"definitions": DEFINITIONS, "marks": MARKS, "few_samples": FEW_SAMPLES, "version": __version__}
