"""Canaries are short greedy requests. What the idle server says to them is learned before any load."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from msgspec.structs import replace

from loadgen.checks.departure import is_beyond_rounding
from loadgen.checks.table import BY_NAME, checks_for
from loadgen.model.answers import Canary
from loadgen.model.events import CheckOff
from loadgen.model.format import Json
from loadgen.model.job import Job
from loadgen.model.request import CANARY, CANARY_INPUTS, CANARY_TURN, INPUT, Request
from loadgen.protocols.encode import encode
from loadgen.protocols.greedy import greedy
from loadgen.server.contact import Contact
from loadgen.server.probe import Solo
from loadgen.text import estimate_tokens

# A model is sure of these, so they have few ties, and no two answers open alike.
_PROMPTS = (
    "Go on counting: 311, 312, 313, 314,",
    "Go on with the months: March, April, May,",
    "Go on with the alphabet: F, G, H, I,",
    "Go on with the days: Monday, Tuesday,",
)
_TOKENS = 16
_FEWEST = 3  # that must repeat. One may hold a tie that even a cache hit flips.


async def learn_canaries(contact: Contact, job: Job, with_logprobs: bool = True, adapters: Sequence[str] = ()) -> Job:
    if BY_NAME["drift"] not in checks_for(job):
        return job
    canaries = await _learn(contact, job, with_logprobs, {})
    if isinstance(canaries, str):
        return _without(contact, job, why=canaries)
    for adapter in adapters:
        more = await _learn(contact, job, with_logprobs, {"model": adapter})
        canaries += [] if isinstance(more, str) else more
    return replace(job, canaries=tuple(canaries))


async def _learn(contact: Contact, job: Job, with_logprobs: bool, params: Json) -> list[Canary] | str:
    """Return the canaries, or why there can be none."""
    canaries = []
    for prompts in pairwise((*_PROMPTS, _PROMPTS[0])):
        request = _request(job, prompts[: min(CANARY_INPUTS, job.dialect.batch_size or 1)], params)
        first = await _send(contact, job, request)
        if not (first.ok and first.heard.text.strip()):
            return "no_answer"
        if first.answer.first.reasoning.strip() and first.answer.first.text.strip():
            return "reasons_first"  # a near tie in its reasoning could change its content from the first word
        second = await _send(contact, job, greedy(request, job.dialect, logprobs=with_logprobs))
        if not second.ok:
            second = await _send(contact, job, request)
        if _repeats(first, second):
            known = replace(request, input_tokens=first.record.input_tokens or 0)
            canaries.append(Canary(known, second.idle, params.get("model")))
    return canaries if len(canaries) >= _FEWEST else "unrepeatable"


def _repeats(first: Solo, second: Solo) -> bool:
    if first.idle.is_vector:  # its last digits may depend on the slot that it got
        return not is_beyond_rounding(first.idle, second.heard.text)
    return second.heard.text == first.heard.text


def _request(job: Job, prompts: Sequence[str], params: Json) -> Request:
    role = INPUT if prompts[1:] else "user"
    request = Request(
        index=0,
        kind=CANARY,
        turn=CANARY_TURN,
        messages=[{"role": role, "content": prompt} for prompt in prompts],
        params=job.endpoint.required | params,
        input_tokens=sum(estimate_tokens(prompt) + job.calibration.overhead for prompt in prompts),
        output_tokens=_TOKENS,
    )
    return greedy(encode(request, job.dialect), job.dialect)


async def _send(contact: Contact, job: Job, request: Request) -> Solo:
    return await contact.send(job, partial(replace, request))


def _without(contact: Contact, job: Job, why: str) -> Job:
    contact.recorder.log(CheckOff(check="drift", why=why))
    return job
