"""Give a draft its words. They follow from the seed and the index, so a new index makes a prompt that is new."""

import json
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.model.format import Json
from loadgen.model.request import PLAIN, Request
from loadgen.protocols.bodies import encode
from loadgen.workload import prompts
from loadgen.workload.features.feature import RequestDraft, Scope
from loadgen.workload.features.lengths import TURN_WORDS
from loadgen.workload.images import data_url, image_part
from loadgen.workload.prompts import Sized, count, sized_prompt
from loadgen.workload.synthetic import batch_of

_OWN_WORDS = 7  # after a shared opening: a marker
_OPENINGS = -1000  # in place of a turn, so that no common opening is any request's own


class Place(NamedTuple):
    own: int  # this request's index
    group: int  # the same for all that may share an opening


def write(draft: RequestDraft, place: Place) -> Request:
    scope = draft.scope
    canaries = [canary for canary in scope.canaries if draft.canary and canary.adapter == draft.adapter]
    if canaries:
        canary = canaries[place.own % len(canaries)]
        return replace(canary.request, index=place.own, at=draft.at)
    index = place.group if draft.identical else place.own
    text = _text(draft, index, place.group)
    rerouted = draft.protocol is not scope.protocol
    request = Request(
        index=place.own,
        kind=PLAIN if draft.plain else "default",
        messages=_messages(draft, text.text, index, place.group),
        params=draft.params,
        stream=draft.stream,
        input_tokens=text.tokens + (draft.own.input_tokens if draft.own else 0),
        output_tokens=draft.answer,
        forced=draft.forced,
        own_text=bool(draft.own),
        own_fields=draft.own_fields,
        estimated=bool(draft.extra) or rerouted,
        api=draft.protocol.name if rerouted else None,
        hang_up_tokens=draft.hang_up_tokens,
        hang_up_s=draft.hang_up_s,
        read_pause_s=draft.read_pause_s,
        at=draft.at,
    )
    if draft.inputs > 1:
        request = batch_of([request, *(_further_input(draft, request, number) for number in range(1, draft.inputs))])
    encoded = encode(request, scope.endpoint.dialect)
    if draft.forced and not encoded.forced:
        return encode(replace(request, params=_forcing(encoded, scope) | draft.params), scope.endpoint.dialect)
    return encoded


def _further_input(draft: RequestDraft, first: Request, number: int) -> Request:
    calibration = draft.scope.endpoint.calibration
    text = _words(draft, first.index, number, prompts.words_for(draft.prompt, calibration))
    sized = sized_prompt(text, draft.prompt, calibration, 0)
    return replace(first, messages=[{"role": "user", "content": sized.text}], input_tokens=sized.tokens)


def _forcing(request: Request, scope: Scope) -> Json:
    """Beside a stop string or a grammar, the field promises no length. The server must still settle the conflict."""
    dialect = scope.endpoint.dialect
    bare = Request(index=0, api=request.api, output_tokens=request.output_tokens, forced=True)
    fields = json.loads(encode(bare, dialect).body or b"{}")
    return {name: value for name, value in fields.items() if name == dialect.force_field}


def _text(draft: RequestDraft, index: int, group: int) -> Sized:
    """Before a user's own text, it is only what makes up the length."""
    scope = draft.scope
    calibration = scope.endpoint.calibration
    ask = prompts.CONTROL_ASK.split() if draft.brief else []
    asking = count(["the", *ask], calibration) - count(["the"], calibration)
    tokens = max(scope.small.prompt, draft.prompt - asking - (draft.own.input_tokens if draft.own else 0))
    words = prompts.words_for(tokens, calibration)
    shared = 0 if draft.shared is None else max(0, words - _OWN_WORDS)
    opening = _words(draft, group, _OPENINGS - (draft.shared or 0), shared).split()
    own = _words(draft, index, 0, words - shared)
    if not (shared or draft.plain or draft.brief):
        own = prompts.prompt(scope.seed, index, words)  # it asks for its marker back, which shows cross-talk
    text = sized_prompt(" ".join([*opening, own]), tokens, calibration, shared)
    return Sized(text.text, text.tokens + asking)


def _words(draft: RequestDraft, index: int, turn: int, count: int) -> str:
    """A shorter text is the start of a longer one."""
    seed = draft.scope.seed
    marker = prompts.marker(seed, index, turn)[:count]
    rest = count - len(marker)
    filler = prompts.FILLER * rest if draft.plain else f" {prompts.filler(rest, seed, index, turn)}"
    return (" ".join(marker) + filler).rstrip()


def _messages(draft: RequestDraft, text: str, index: int, group: int) -> list[Json]:
    messages = _prefixed(draft.own.messages, text) if draft.own else [{"role": "user", "content": text}]
    speaker = index if draft.shared is None else group
    for turn in range(1, draft.turns):
        messages.append({"role": "assistant", "content": _words(draft, speaker, -turn, TURN_WORDS)})
        messages.append({"role": "user", "content": _words(draft, speaker, turn, TURN_WORDS)})
    if not messages[-1].get("content"):  # a user's own may end in a call of a tool, or its result
        messages.append({"role": "user", "content": text})
    last = messages[-1]["content"]
    if draft.postscript:
        last = _joined(last, draft.postscript)
    if draft.brief:
        last = _joined(last, prompts.CONTROL_ASK)
    if draft.image_side:
        last = [image_part(data_url(draft.image_side, index)), *_parts(last)]
    return [*messages[:-1], messages[-1] | {"content": last}]


def _prefixed(messages: list[Json], text: str) -> list[Json]:
    first, *rest = messages
    if "role" not in first:
        return [{"role": "user", "content": text}, *messages]
    return [first | {"content": _joined(text, first.get("content") or "")}, *rest]


def _joined(one: str | list[Json], other: str | list[Json]) -> str | list[Json]:
    if isinstance(one, str) and isinstance(other, str):
        return f"{one} {other}"
    return _parts(one) + _parts(other)


def _parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
