"""report.html: one file that opens offline. This module is imported only when a page is drawn."""

import json
from importlib.resources import files

import jinja2
import msgspec
from markupsafe import Markup

from loadgen.errors import UsageError
from loadgen.model.failure import Incident
from loadgen.model.summary import Summary
from loadgen.model.trial import AXES
from loadgen.report import cells, tables
from loadgen.report.charts.incident import incident_charts
from loadgen.report.charts.levels import Mark, level_charts
from loadgen.report.charts.parts import DEFINITIONS, Chart
from loadgen.report.charts.timelines import hunt_charts, timeline_charts
from loadgen.report.command import CommandReport, recording_of
from loadgen.report.commandline import REACH, flags, loadgen_line
from loadgen.report.facts import coverage_facts, facts
from loadgen.report.hunt import STATUS, failure_is_listed, finding_cards, pair_matrix, unconfirmed_cards
from loadgen.store.folder import incident_in
from loadgen.store.incidents import read_manifest
from loadgen.store.state import RunState
from loadgen.text import printable
from loadgen.units import show_duration
from loadgen.verdict.ramp import by_level
from loadgen.version import __version__

_FACT_WIDTH = 1000
_SETTINGS_SHOWN = 200_000  # characters: a profile may hold large schemas

Sections = dict[str, list[Chart]]
_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("loadgen.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)


def run_page(state: RunState, summary: Summary, command_report: CommandReport) -> str:
    sections = _load_charts(state, summary, command_report)
    left_out = 0
    listed = failure_is_listed(summary)
    incident = None if listed else _incident(state, summary)
    if incident:
        sections["incident"], left_out = incident_charts(incident)
    shown = [tables.outages_table(summary), tables.trials_table(summary, command_report), tables.kinds_table(summary)]
    return render(
        command_report.page,
        sections,
        result=summary,
        reproduced=summary.has_reproducer,
        facts=facts(summary, command_report, _FACT_WIDTH),
        tiles=command_report.tiles(summary),
        listed=listed,
        reproduce=_command_line(state) if listed else _reproduce(state, summary),
        finding_cards=finding_cards(state),
        unconfirmed_cards=unconfirmed_cards(state),
        statuses=STATUS,
        coverage_facts=coverage_facts(summary),
        matrix=pair_matrix(summary.coverage, summary.findings or []) if summary.coverage else {},
        incident=incident,
        left_out=left_out,
        tables=[table for table in shown if table.rows],
        health=_client_health(summary),
        command=_command_line(state),
        settings=json.dumps(msgspec.to_builtins(state.run), indent=2, ensure_ascii=False)[:_SETTINGS_SHOWN],
    )


def render(template: str, sections: Sections, **values: object) -> str:
    figures = {chart.id: {"data": chart.data, "layout": chart.layout} for group in sections.values() for chart in group}
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8") if figures else ""
    return _environment.get_template(template).render(
        sections=sections,
        figures=figures,
        plotly=Markup(plotly),
        definitions=DEFINITIONS,
        marks=cells.MARKS,
        few_samples=cells.FEW_SAMPLES,
        duration=show_duration,
        version=__version__,
        **values,
    )


def _load_charts(state: RunState, summary: Summary, command_report: CommandReport) -> Sections:
    if not command_report.has_trials:
        return {"hunt": hunt_charts(state)}
    if command_report.by_level and summary.trials:
        marks = [Mark(summary.first_failing_level or None, "fails"), Mark(summary.knee_concurrency, "knee", "@muted")]
        return {"levels": level_charts({"": by_level(state)}, state.rules.slos, marks, AXES[state.asked.axis].label)}
    if command_report.measures and summary.totals.requests:
        return {"time": timeline_charts({"": state}, summary)}
    return {}


def _incident(state: RunState, summary: Summary) -> Incident | None:
    folder = incident_in(state.folder, summary.failure.incident) if summary.failure else None
    try:
        return read_manifest(folder) if folder else None
    except UsageError:  # it was moved away, or a full disk cut it short
        return None


def _command_line(state: RunState) -> str:
    source = [state.asked.source] if state.asked.source else []
    return loadgen_line(state.run.command, *source, state.asked.url, *flags(state.run))


def _reproduce(state: RunState, summary: Summary) -> str:
    failure = summary.failure
    if summary.has_reproducer:
        return str(summary.next_command)
    if failure and failure.incident and failure.reason not in ("decay", "backlog", "cut"):
        return loadgen_line("replay", recording_of(summary, failure), summary.url, *flags(state.run, REACH))
    return _command_line(state)


def _client_health(summary: Summary) -> dict[str, str]:
    client = summary.client
    health = {
        "Kept up": "no: timings are unreliable" if client.saturated else "yes",
        "Longest event-loop lag": cells.milliseconds(client.max_loop_lag_ms),
        "Highest CPU": f"{client.max_cpu:.0%} of a core" if client.max_cpu else "-",
        "Sent again on a new connection": f"{client.resent:,}",
        "Route": client.route,
    }
    if late := [trial.send_lateness_ms.p99 for trial in summary.trials if trial.send_lateness_ms]:
        health["Send lateness p99"] = cells.milliseconds(max(late))
    return health
