"""report.html: one file that opens offline. This module is imported only when a page is drawn."""

import json
import re
import shlex
from contextlib import suppress
from importlib.resources import files

import jinja2
from markupsafe import Markup

from loadgen.errors import UsageError
from loadgen.model import Json
from loadgen.report import tables
from loadgen.report.charts.incident import incident_charts
from loadgen.report.charts.levels import Mark, level_charts
from loadgen.report.charts.parts import DEFINITIONS, Chart
from loadgen.report.charts.timelines import timeline_charts
from loadgen.results import explain
from loadgen.results.comparison import levels
from loadgen.results.fold import Fold
from loadgen.results.incident import Incident, read_manifest
from loadgen.text import printable
from loadgen.units import show_duration
from loadgen.version import __version__

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("loadgen.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _render(template: str, sections: dict[str, list[Chart]], **values: object) -> str:
    figures = {chart.id: {"data": chart.data, "layout": chart.layout} for group in sections.values() for chart in group}
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8") if figures else ""
    return _environment.get_template(template).render(
        sections=sections,
        figures=figures,
        plotly=Markup(plotly),
        definitions=DEFINITIONS,
        marks=tables.MARKS,
        few_samples=tables.FEW_SAMPLES,
        duration=show_duration,
        version=__version__,
        **values,
    )


def _incident(fold: Fold, summary: Json) -> Incident | None:
    folder = str((summary["failure"] or {}).get("incident"))
    with suppress(UsageError):
        return read_manifest(fold.folder / folder) if re.fullmatch(r"incidents/\d+", folder) else None
    return None


def _tiles(summary: Json) -> list[tuple[str, str]]:
    totals, tiles = summary["totals"], dict[str, str]()
    if shrunk := summary.get("shrunk"):
        tiles = {
            "requests needed": f"{shrunk['requests']:,}",
            "reproduced": f"{shrunk['reproduced']} of {shrunk['attempts']}",
        }
        return list(tiles.items())
    if summary["command"] == "ramp":
        for label, key in (
            ("last passing level", "highest_passing_concurrency"),
            ("first failing level", "first_failing_concurrency"),
        ):
            tiles[label] = f"{summary[key]:,}" if summary[key] else "none"
    elif summary["trials"] and tables.load_text(summary["trials"][0]) != "-":
        tiles["concurrency" if summary["trials"][0]["concurrency"] else "rate"] = tables.load_text(summary["trials"][0])
    if summary.get("availability") is not None:
        tiles["available"] = f"{summary['availability']:.1%}"
    return [*tiles.items(), ("requests", f"{totals['requests']:,}"), ("failed", f"{totals['failures']:,}")]


def _reproduce(fold: Fold, summary: Json) -> str:
    incident = (summary["failure"] or {}).get("incident")
    if summary.get("finding"):
        return str(summary["next_command"])
    if not incident or summary["failure"]["reason"] == "decay":
        return explain.command_line(fold.run)
    whole = summary["failure"]["depends_on"] == "history"
    return shlex.join(["loadgen", "replay", summary["run_dir"] + ("" if whole else f"/{incident}"), summary["url"]])


def run_page(fold: Fold, summary: Json) -> str:
    sections: dict[str, list[Chart]] = {}
    if summary["command"] == "ramp" and summary["trials"]:
        marks = [
            Mark(summary["first_failing_concurrency"], "fails"),
            Mark(summary["knee_concurrency"], "knee", "@muted"),
        ]
        sections["levels"] = level_charts({"": levels(fold)}, fold.rules.slos, marks)
    elif summary["command"] != "shrink" and summary["totals"]["requests"]:
        sections["time"] = timeline_charts({"": fold}, summary)
    left_out = 0
    if incident := _incident(fold, summary):
        sections["incident"], left_out = incident_charts(incident)
    client = summary["client"]
    health = {
        "Kept up": "no: timings are unreliable" if client["saturated"] else "yes",
        "Longest event-loop lag": tables.milliseconds(client["max_loop_lag_ms"]),
        "Highest CPU": f"{client['max_cpu']:.0%} of a core" if client["max_cpu"] else "-",
        "Sent again on a new connection": f"{client['resent']:,}",
        "Route": client["route"],
    }
    if late := [trial["send_lateness_ms"]["p99"] for trial in summary["trials"] if trial["send_lateness_ms"]]:
        health["Send lateness p99"] = tables.milliseconds(max(late))
    shown = [tables.outages_table(summary), tables.trials_table(summary), tables.kinds_table(summary)]
    return _render(
        "run.html",
        sections,
        result=summary,
        facts=tables.facts(summary, 1000),
        tiles=_tiles(summary),
        reproduce=_reproduce(fold, summary),
        incident=incident,
        left_out=left_out,
        tables=[table for table in shown if table.rows],
        health=health,
        command=explain.command_line(fold.run),
        settings=json.dumps(fold.run, indent=2, ensure_ascii=False)[:200_000],
    )


def comparison_page(before: Fold, after: Fold, comparison: Json) -> str:
    folds, sections = {"before": before, "after": after}, {}
    if "ramp" in (before.run["command"], after.run["command"]):
        marks = [
            Mark(comparison[name]["first_failing_concurrency"], f"{name} fails", colour)
            for name, colour in (("before", "@one"), ("after", "@two"))
        ]
        sections["levels"] = level_charts({name: levels(fold) for name, fold in folds.items()}, [], marks)
    else:
        sections["time"] = timeline_charts(folds, None)
    sides = [comparison[name] for name in folds]
    tiles = [("verdict", " → ".join(side["verdict"] for side in sides))]
    if "levels" in sections:
        tiles.append(
            ("first failing level", " → ".join(str(side["first_failing_concurrency"] or "none") for side in sides))
        )
    return _render(
        "page.html",
        sections,
        result=comparison,
        facts=tables.comparison_facts(comparison),
        tiles=tiles,
        tables=[tables.comparison_table(comparison)],
    )
