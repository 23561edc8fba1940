"""`loadgen report`"""

from pathlib import Path

from loadgen.commands.table import report_for
from loadgen.model.summary import Summary
from loadgen.report.command import CommandReport
from loadgen.report.files import write_reports
from loadgen.store.journal import is_running
from loadgen.store.state import load_state


def report(run: Path) -> tuple[Summary, CommandReport]:
    state = load_state(run)
    command_report = report_for(state)
    return write_reports(state, command_report, is_running(state.folder)), command_report
