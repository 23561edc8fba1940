"""A bench with no server: a function says how each trial ends."""

from loadgen.model.events import TrialEnd, TrialStart
from loadgen.model.executor import TrialResult
from loadgen.model.failure import Failure, Occurrence
from loadgen.model.judgement import Judgement
from loadgen.model.trial import WorkDone


def occurrence(outcome="server_error", message="boom", after="recovered", **fields):
    return Occurrence(Failure(outcome=outcome, message=message, server_after=after, **fields))


class FakeExecutor:
    """`behave(bench, trial, source)` gives a sighting, a judgement or None for a pass, and may `count` requests.

    The server is restarted after a failure and when a trial asks for it, if it `can_restart`.
    """

    def __init__(self, behave, can_restart=True, wear=0):
        self.behave = behave
        self.can_restart = can_restart
        self.restart_s = 0.0
        self.wear = wear
        self.sent = 0
        self.trials = []
        self.results = []

    def count(self, requests=1):
        self.sent += requests
        self.wear += requests

    async def run(self, trial, source):
        fresh = not self.results
        if self.can_restart and (trial.fresh or (self.results and self.results[-1].failed)):
            fresh = True
            self.wear = 0
        self.sent = 0
        self.trials.append(trial)
        number = len(self.trials)
        ending = self.behave(self, trial, source)
        seen = ending if isinstance(ending, Occurrence) else None
        judgement = Judgement("failed", "errors") if seen else ending or Judgement("passed")
        start = TrialStart(
            trial=number, fresh=fresh, phase=trial.phase.name, first_index=0, concurrency=trial.concurrency
        )
        end = TrialEnd(trial=number, work_done=WorkDone(self.wear, 100 * self.wear), sent=self.sent)
        self.results.append(TrialResult(start, end, None, judgement, seen))
        return self.results[-1]
