"""Every command that sends load."""

from loadgen.commands.hunt import HUNT
from loadgen.commands.ramp import RAMP
from loadgen.commands.replay import REPLAY
from loadgen.commands.run import RUN
from loadgen.commands.shrink import SHRINK
from loadgen.commands.soak import SOAK
from loadgen.report.stories.story import Story
from loadgen.store.fold import Fold

COMMANDS = {command.name: command for command in (HUNT, RAMP, RUN, SOAK, REPLAY, SHRINK)}


def story_of(fold: Fold) -> Story:
    """A later version's command is told as a plain load."""
    command = COMMANDS.get(fold.run.command)
    return command.story if command else Story()
