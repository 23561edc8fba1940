"""Every command that sends load."""

from loadgen.commands import sweep
from loadgen.commands.hunt import HUNT
from loadgen.commands.ramp import RAMP
from loadgen.commands.replay import REPLAY
from loadgen.commands.run import RUN
from loadgen.commands.shrink import SHRINK
from loadgen.commands.soak import SOAK
from loadgen.model.sweep import NAME as SWEEP
from loadgen.report.stories.story import Story
from loadgen.store.fold import Fold

COMMANDS = {command.name: command for command in (HUNT, RAMP, RUN, SOAK, REPLAY, SHRINK)}
# A sweep is no session of its own, but one for each cell.
OPTIONS = {name: command.options for name, command in COMMANDS.items()} | {SWEEP: sweep.OPTIONS}


def story_of(fold: Fold) -> Story:
    """A later version's command is told as a plain load."""
    command = COMMANDS.get(fold.run.command)
    return command.story if command else Story()
