"""The story of requests that were sent again."""

from loadgen.model.failure import Failure
from loadgen.model.summary import Summary
from loadgen.report.stories.story import Story
from loadgen.units import plural


class ReplayStory(Story):
    tests_each_trial = True

    def failed(self, summary: Summary, failure: Failure, what: str) -> str:
        counts = summary.replay
        if not counts:  # a trace, which has no failure of its own to bring back
            return super().failed(summary, failure, what)
        if counts.reproduced:
            return f"The same failure came back in {counts.reproduced} of {plural(counts.attempts, 'attempt')}: {what}."
        return f"The server failed, in a new way: {what}."
