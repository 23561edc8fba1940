"""Whether the server makes an answer as long as it is told to. Neither its name nor a full answer says so."""

from enum import Enum, auto

from msgspec.structs import replace

from loadgen.model.job import Job
from loadgen.model.request import Request
from loadgen.server.calibrate import CONTROL_TOKENS, is_full
from loadgen.server.contact import Contact
from loadgen.server.probe import Solo

_BEYOND_TOKENS = 6  # past the answer's own end: more than a miscount, and quick


class Forcing(Enum):
    WORKS = auto()
    IGNORED = auto()
    UNSEEN = auto()  # the model ran to the limit anyway, as base and reasoning models do


async def try_forcing(contact: Contact, job: Job, plain: Solo, forced: Solo) -> Forcing:
    """`plain` and `forced` were sampled, so they can differ by chance. One greedy prompt, sent both ways, cannot."""
    if not (job.dialect.force_field and is_full(forced)):
        return Forcing.IGNORED
    if job.dialect.inputs:  # the model itself declares the field
        return Forcing.WORKS
    control = contact.supervisor.prober.control(job, CONTROL_TOKENS)
    greedy = replace(control, params=control.params | {"temperature": 0})
    by_samples = Forcing.UNSEEN if is_full(plain) else Forcing.WORKS  # for a server that refuses the greedy pair
    free = await _ask(contact, job, greedy)
    if not free.ok:
        return by_samples
    if is_full(free):
        return Forcing.UNSEEN
    limit = (free.record.output_tokens or 0) + _BEYOND_TOKENS
    held = await _ask(contact, job, replace(greedy, forced=True, output_tokens=limit))
    if not held.ok:
        return by_samples
    went_on = (held.record.output_tokens or 0) > limit - _BEYOND_TOKENS / 2
    return Forcing.WORKS if went_on else Forcing.IGNORED


async def _ask(contact: Contact, job: Job, request: Request) -> Solo:
    solo = await contact.send(job, lambda: request)
    if not solo.ok and solo.record.outcome != "rejected":
        await contact.fail(job, "control", solo)
    return solo
