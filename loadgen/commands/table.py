"""Every command that sends load."""

from loadgen.commands.hunt.command import HUNT
from loadgen.commands.ramp.command import RAMP
from loadgen.commands.replay import REPLAY
from loadgen.commands.run import RUN
from loadgen.commands.shrink.command import SHRINK
from loadgen.commands.soak.command import SOAK
from loadgen.commands.sweep.command import SWEEP_OPTIONS
from loadgen.model.sweep import NAME
from loadgen.report.command import CommandReport
from loadgen.store.state import RunState

COMMANDS = {command.name: command for command in (HUNT, RAMP, RUN, SOAK, REPLAY, SHRINK)}
# A sweep is no session of its own, but one for each cell.
OPTIONS = {name: command.options for name, command in COMMANDS.items()} | {NAME: SWEEP_OPTIONS}


def report_for(state: RunState) -> CommandReport:
    """A later version's command is told as a plain load."""
    command = COMMANDS.get(state.run.command)
    return command.command_report if command else CommandReport()
