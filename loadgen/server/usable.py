"""Tells a server whose every answer is empty or garbage from a model that gives such an answer now and then."""

from functools import partial

from msgspec.structs import replace

from loadgen.checks.table import BY_NAME, convict
from loadgen.model.job import Job
from loadgen.server.probe import Solo
from loadgen.server.supervisor import Supervisor

# Any model answers some of these, be it a base model or a chat model. A model may loop on one, but not on all.
_PROMPTS = (
    "The capital of France is",
    "Name three colours.",
    "Once upon a time, there was a",
    "What is two plus three?",
    "The days of the week are Monday,",
    "Write one sentence about the sea.",
    "To make a cup of tea, first",
    "How many legs has a spider?",
    "Count from one to five: one,",
    "Say hello in Spanish.",
    "The opposite of hot is",
    "Why is the sky blue?",
)
_TOKENS = 32
_REASONING_TOKENS = 1024
_FEWEST = 8  # unusable answers that fail the server. The other requests may have been refused.


async def gives_usable_answers(supervisor: Supervisor, job: Job, control: Solo) -> bool:
    """True if `control` or any of a dozen ordinary prompts gets a usable answer. If not, `control` is marked failed."""
    check = supervisor.rules.unusable(control.heard.flaws)
    if not check:
        return True
    unusable = 0
    # The last one has room for reasoning that the server neither shows nor counts.
    limits = [*[_TOKENS] * (len(_PROMPTS) - 1), min(_REASONING_TOKENS, job.calibration.window // 2)]
    for prompt, limit in zip(_PROMPTS, limits, strict=True):
        request = replace(supervisor.prober.control(job, limit), messages=[{"role": "user", "content": prompt}])
        solo = await supervisor.alone(job, partial(replace, request))
        if solo.ok and not supervisor.rules.unusable(solo.heard.flaws):
            return True
        unusable += solo.ok
    if unusable < _FEWEST:
        return True
    convict(control.record, BY_NAME[check], control.heard.flaws[check])
    supervisor.distrust(control.request, check)
    return False
