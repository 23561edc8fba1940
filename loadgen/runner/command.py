"""What a command that sends load is."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from loadgen.errors import StopReason
from loadgen.report.stories.story import Story
from loadgen.runner.session import Session
from loadgen.settings.options import Groups, Settings


class Experiment(NamedTuple):
    settings: Settings  # with what the command adds: its defaults, or those of a stored run
    perform: Callable[[Session], Awaitable[StopReason]]


@dataclass(frozen=True)
class Command:
    name: str
    help: str
    options: Groups
    prepare: Callable[[Settings], Experiment]  # reads and checks all input, before anything starts
    story: Story
    takes_source: bool = False
    checks_content: bool = False  # unless told otherwise
