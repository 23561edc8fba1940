"""`loadgen report` rebuilds the summary and the page of a stored run."""

from pathlib import Path

from loadgen.commands.table import report_for
from loadgen.model.summary import Summary
from loadgen.report.document import Document
from loadgen.report.files import write_reports
from loadgen.store.journal import is_running
from loadgen.store.state import load_state


def report(run: Path) -> tuple[Summary, Document]:
    state = load_state(run)
    command_report = report_for(state)
    summary = write_reports(state, command_report, is_running(state.folder))
    return summary, command_report.document(state, summary)
