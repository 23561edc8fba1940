"""The parts of one run. A command composes them, and none of them knows the others' insides."""

from dataclasses import dataclass

import anyio

from loadgen.errors import Inconclusive, StopReason
from loadgen.load.crew import Crew
from loadgen.model.events import End
from loadgen.model.job import Job
from loadgen.report.progress import Progress
from loadgen.report.stories.story import Story
from loadgen.runner.capture import Capture
from loadgen.server.contact import Contact, IfBroken, ServerFailed
from loadgen.server.supervisor import Supervisor
from loadgen.settings.options import Settings
from loadgen.store.recorder import Recorder


def end_for(stop: Inconclusive) -> End:
    return End(stop_reason=stop.reason, message=stop.message, hint=stop.hint)


class Halt:
    """Ends a run from outside its command: a signal, a budget or a full disk. The first reason stands."""

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.end: End | None = None

    def __call__(self, end: End) -> None:
        self.end = self.end or end
        self.scope.cancel()

    def give_up(self, stop: Inconclusive) -> None:
        self(end_for(stop))

    @property
    def disk_full(self) -> bool:
        return self.end is not None and self.end.stop_reason == StopReason.DISK_FULL


@dataclass(frozen=True)
class Session:
    settings: Settings
    story: Story
    job: Job  # with a guess for its endpoint. Preflight gives the one that is sent with.
    recorder: Recorder
    progress: Progress
    supervisor: Supervisor
    capture: Capture
    crew: Crew
    halt: Halt
    loaded: anyio.Event  # set when the first trial starts

    def contact(self, if_broken: IfBroken) -> Contact:
        return Contact(self.settings, self.supervisor, self.recorder, self.progress, if_broken)

    def record_failure(self, failure: ServerFailed) -> None:
        """Journal a failure in preflight, and keep its request as an incident."""
        self.recorder.log(failure.event)
        if solo := failure.solo:
            self.capture.of_preflight(failure.job, solo.request, solo.record, failure.aftermath)
