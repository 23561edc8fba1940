"""A profile becomes requests: a pure function of (profile, seed, index).

A run stores only its seed, so the order of the random draws is part of the stored format.
"""

import json
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice, takewhile
from typing import NamedTuple, TypeGuard

import msgspec
from msgspec.structs import replace

from loadgen.errors import TooLong, Unfit
from loadgen.model.endpoint import Calibration, Dialect
from loadgen.model.format import Json
from loadgen.model.record import Record
from loadgen.model.request import BLOCK, INPUT, NextTurn, Request, Skipped, Source
from loadgen.model.trial import Axis
from loadgen.protocols.answer import Choice, ToolCall
from loadgen.protocols.bodies import is_streamed
from loadgen.protocols.messages import flatten
from loadgen.protocols.table import protocol_named
from loadgen.text import clip, estimate_tokens
from loadgen.workload import attachments, prompts
from loadgen.workload.attachments import Attachments, Cost, cost_of
from loadgen.workload.body import body_request, with_params
from loadgen.workload.lengths import Length, answer_room, answer_that_fits, longest_prompt, usable_window
from loadgen.workload.profile import AnyKind, BodyKind, Cancel, Kind, Profile
from loadgen.workload.prompts import Sized, sized_prompt
from loadgen.workload.tools import function_tool, names_of

# For embeddings, several prompts go into one request.


def in_batches(source: Source, dialect: Dialect) -> Source:
    return _Batched(source, dialect.batch_size) if dialect.batch_size else source


@dataclass(frozen=True)
class _Batched:
    source: Source
    size: int

    def requests(self, first: int, part: int, parts: int) -> Iterator[Request | Skipped]:
        """Every worker forms all batches, so that they are the same as with one."""
        if self.size == 1:
            return (batch_of([item]) if _is_loose(item) else item for item in self.source.requests(first, part, parts))
        return islice(self._all(first), part, None, parts)

    def _all(self, index: int) -> Iterator[Request | Skipped]:
        waiting: list[Request] = []
        for item in self.source.requests(index, 0, 1):
            if not _is_loose(item):
                yield item
                continue
            waiting.append(item)
            if len(waiting) == self.size:
                yield replace(batch_of(waiting), index=index)
                index += 1
                waiting = []
        if waiting:
            yield replace(batch_of(waiting), index=index)


def _is_loose(item: Request | Skipped) -> TypeGuard[Request]:
    """One that has its bytes, or is a batch already, goes as it is."""
    if isinstance(item, Skipped) or item.body is not None:
        return False
    return not any(message.get("role") == INPUT for message in item.messages)


def batch_of(requests: Sequence[Request]) -> Request:
    """It has the fields and the time of the first. With no answer to reply to, there is no later turn."""
    return replace(
        requests[0],
        messages=[{"role": INPUT, "content": flatten(request.messages)} for request in requests],
        input_tokens=sum(request.input_tokens for request in requests),
        own_text=any(request.own_text for request in requests),
        clipped=any(request.clipped for request in requests),
        follow_ups=[],
    )


# Later turns, which carry the server's real answers.


_TURN_OVERHEAD = 12  # role markers around an answer and the next question, at most
_CALL_OVERHEAD = 48  # the name, ids and markers around a tool call and its result, at most
_NO_WORDS_LEFT = "done"  # some servers refuse an empty result
_REREAD_GROWTH = 1.1  # an answer can count longer when it is read back in than it did coming out


class _Passage(NamedTuple):
    """Some messages, and their length without the chat template's own tokens."""

    messages: list[Json]
    tokens: int


class Conversation:
    def __init__(self, first: Request, calibration: Calibration) -> None:
        self._last = first
        self._calibration = calibration
        self._overhead = calibration.overhead + first.tool_tokens  # in every turn, whatever is forgotten
        self._question = _Passage(first.messages, first.input_tokens - self._overhead)
        self._history: list[_Passage] = []  # each a question with its answer

    def next_turn(self, follow_up: NextTurn, answer: Choice, record: Record) -> Request:
        """After an answer that called tools, the follow-up's text is their results."""
        window = usable_window(self._calibration)
        carried = self._carried(answer.calls.values())
        self._remember(answer.text.decode(errors="replace") if carried else answer.said, carried, record)
        asked = _results(follow_up.text, carried) or [{"role": "user", "content": follow_up.text + follow_up.ask}]
        self._question = _Passage(asked, follow_up.input_tokens - self._calibration.overhead)
        bare_tokens = self._overhead + self._question.tokens
        room = min(window - answer_room(follow_up.output_tokens, window), longest_prompt(self._calibration))
        self._forget_beyond(room - bare_tokens)
        input_tokens = bare_tokens + self._history_tokens()
        self._last = replace(
            self._last,
            turn=self._last.turn + 1,
            messages=self._messages(),
            input_tokens=input_tokens,
            output_tokens=answer_that_fits(follow_up.output_tokens, input_tokens, window),
            estimated=self._last.estimated or bool(carried),
            fits=False,
        )
        return self._last

    def _carried(self, calls: Iterable[ToolCall]) -> list[Json]:
        """Only whole calls of tools that exist. Servers rightly refuse a history with any other."""
        offered = names_of(self._last.params.get("tools"))
        carried = []
        for place, call in enumerate(calls):
            arguments = call.arguments.decode(errors="replace").strip() or "{}"
            if call.name in offered and _is_object(arguments):
                call_id = call.id or f"t{self._last.turn:04}c{place:03}"  # Mistral takes only nine letters or digits
                carried.append({"id": call_id, **function_tool(call.name, arguments=arguments)})
        return carried

    def _remember(self, answer: str, calls: list[Json], record: Record) -> None:
        """Of our count and the server's it takes the larger: too low a count would overflow the window."""
        question_tokens = self._question.tokens
        if record.input_tokens:
            counted = record.input_tokens - self._overhead - self._history_tokens()
            question_tokens = max(question_tokens, counted)
        said = " ".join([answer, *(call["function"]["arguments"] for call in calls)])
        estimated = estimate_tokens(said) * self._calibration.tokens_per_word
        answer_tokens = max(record.output_tokens or 0, estimated)
        reply: Json = {"role": "assistant", "content": answer}
        if calls:
            reply |= {"content": answer or None, "tool_calls": calls}
        tokens = question_tokens + round(answer_tokens * _REREAD_GROWTH) + _TURN_OVERHEAD + _CALL_OVERHEAD * len(calls)
        self._history.append(_Passage([*self._question.messages, reply], tokens))

    def _forget_beyond(self, room: int) -> None:
        """As chat clients do, it forgets the oldest exchanges when the window is full."""
        while self._history and self._history_tokens() > room:
            self._history.pop(0)

    def _history_tokens(self) -> int:
        return sum(exchange.tokens for exchange in self._history)

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        for exchange in self._history:
            messages += exchange.messages
        messages += self._question.messages
        # Results whose calls are forgotten would be refused, so the user says them.
        orphans = list(takewhile(lambda message: message.get("role") == "tool", messages))
        if orphans:
            messages[: len(orphans)] = [{"role": "user", "content": " ".join(each["content"] for each in orphans)}]
        return messages


def with_made_up_call(first: Request, follow_up: NextTurn, calibration: Calibration) -> Request:
    """The second turn, had the model called the first tool."""
    answer = Choice()
    answer.calls[0] = ToolCall(names_of(first.params["tools"])[0])
    record = Record(index=first.index, start_s=0.0, end_s=0.0, outcome="ok")
    return Conversation(first, calibration).next_turn(follow_up, answer, record)


def _results(text: str, calls: list[Json]) -> list[Json]:
    """The calls share the text, so that the turn has its length however many there are."""
    words = text.split()
    shares = [" ".join(words[place :: len(calls)]) or _NO_WORDS_LEFT for place in range(len(calls))]
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": share}
        for call, share in zip(calls, shares, strict=True)
    ]


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(arguments), dict)
    except (msgspec.DecodeError, RecursionError):
        return False


# The requests of a profile's kinds that are a user's own bodies.


_KEPT_BYTES = 64 << 20  # of changed bodies. Writing one again takes as long as parsing it.


def body_key(kind: str) -> str:
    """The name under which the server's count of its prompt is kept."""
    return f"body/{kind}"


class BodyKinds:
    def __init__(self, calibration: Calibration, dialect: Dialect | None) -> None:
        self._counts = calibration.measured
        self._dialect = dialect
        self._unchanged: dict[str, Request] = {}  # by kind
        self._changed: dict[tuple[str, str], Request] = {}  # by kind and drawn values
        self._room = _KEPT_BYTES

    def request(self, index: int, kind: BodyKind, varied: Json) -> Request:
        key = kind.name, json.dumps(varied)
        request = self._changed.get(key)
        if request is None:
            request = with_params(self._as_written(kind), kind.params | varied, self._dialect)
            request = replace(request, stream=self._streams(request))
            self._room -= len(request.body or b"")
            if self._room >= 0:
                self._changed[key] = request
        return replace(request, index=index)

    def _streams(self, request: Request) -> bool:
        if self._dialect is None:
            return bool(request.stream)
        unasked = protocol_named(self._dialect.api).streams_unasked
        return is_streamed(json.loads(request.body or b"{}"), unasked) and not self._dialect.batch_size

    def _as_written(self, kind: BodyKind) -> Request:
        if kind.name not in self._unchanged:
            request = body_request(kind.body.content, kind.body.fields)
            counted = self._counts.get(body_key(kind.name))
            self._unchanged[kind.name] = replace(
                request, kind=kind.name, own_text=True, input_tokens=counted or request.input_tokens, fits=bool(counted)
            )
        return self._unchanged[kind.name]


# A profile becomes requests: a pure function of (profile, seed, index).
#
# A run stores only its seed, so the order of the random draws is part of the stored format.


_MAX_SAMPLES = 32  # preflight sends them one at a time, before any load
_GAUGE_ANSWER = 128  # tokens at most: room for a call, since some servers fail on one that is cut off
_LABEL_WIDTH = 40  # a varied value can be a whole schema, and its label goes into every record
_compact_json = json.JSONEncoder(separators=(",", ":")).encode


def shape_rng(seed: int, index: int) -> random.Random:
    """Follows the position alone, so that a level which is tried again gets the same mix."""
    return random.Random(f"{seed} {index % BLOCK}")


class _Shape(NamedTuple):
    """What is chosen before a request is written."""

    kind: Kind
    input_tokens: int
    varied: Json  # one value for each key of the kind's `vary`
    attached: Attachments


@dataclass(frozen=True)
class Synthetic:
    profile: Profile
    seed: int
    calibration: Calibration
    dialect: Dialect | None = None  # says where a body keeps its options
    with_pixels: bool = True  # a preview needs only what images cost

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        return map(self.request, count(first + part, parts))

    def request(self, index: int) -> Request:
        rng = shape_rng(self.seed, index)
        kinds = self.profile.requests
        [kind] = rng.choices(kinds, [kind.weight for kind in kinds])
        varied = {key: rng.choice(values) for key, values in kind.vary.items()}
        if isinstance(kind, BodyKind):
            request = self._own(index, kind, varied)
        else:
            request = self._conversation(index, kind, varied, rng)
        if kind.cancel:
            request.hang_up_tokens = self._hang_up_tokens(request, kind.cancel, rng)
        return request

    def samples(self, first: int) -> list[Request]:
        """For preflight: each kind at its longest, each varied value once, and a turn with a tool's result."""
        rng = random.Random(self.seed)
        kinds = [kind for kind in self.profile.requests if kind.weight]
        places = [(kind, 0) for kind in kinds]
        places += [(kind, place) for kind in kinds for place in range(1, max(map(len, kind.vary.values()), default=0))]
        samples = [self._sample(index, *each, rng) for index, each in enumerate(places[:_MAX_SAMPLES], first)]
        for kind in self.profile.written:
            if kind.weight and kind.tools and kind.turns.high > 1 and len(samples) < _MAX_SAMPLES:
                index = first + len(samples)
                opening = self._build(index, _smallest(kind, Attachments(kind.most_tools)), rng)
                samples.append(with_made_up_call(opening, self._follow_up(opening, 1, kind, rng), self.calibration))
        return samples

    def gauges(self, first: int) -> dict[str, Request]:
        """For preflight to measure tools and images by. The `input_tokens` of each are those of its text alone."""
        rng = random.Random(self.seed)
        shapes = {
            key: _smallest(kind, attached)
            for kind in self.profile.written
            for key, attached in attachments.to_measure(kind)
            if kind.weight
        }
        gauges = {}
        for index, (key, shape) in enumerate(shapes.items(), first):
            request = self._build(index, shape, rng)
            text_tokens = request.input_tokens - request.tool_tokens - request.image_tokens
            answer = min(request.answer_tokens, _GAUGE_ANSWER)
            gauges[key] = replace(request, input_tokens=text_tokens, output_tokens=answer, forced=False)
        return gauges

    def check_fit(self) -> None:
        for kind in self.profile.written:
            self._check_prompts_fit(kind)
            self._check_prefix_fits(kind)
            self._check_attachments_fit(kind)

    def most_attached(self, kind: Kind) -> Cost:
        return cost_of(attachments.largest(kind), kind, self.calibration)

    @cached_property
    def _bodies(self) -> BodyKinds:
        return BodyKinds(self.calibration, self.dialect)

    def _own(self, index: int, kind: BodyKind, varied: Json) -> Request:
        request = self._bodies.request(index, kind, varied)
        request.varied = _label(varied)
        return request

    def _conversation(self, index: int, kind: Kind, varied: Json, rng: random.Random) -> Request:
        window = self.calibration.window
        input_tokens = kind.input_tokens.draw(rng, window)
        request = self._build(index, _Shape(kind, input_tokens, varied, attachments.draw(kind, rng, window)), rng)
        for turn in range(1, kind.turns.draw(rng, window)):
            request.follow_ups.append(self._follow_up(request, turn, kind, rng))
        return request

    def _sample(self, index: int, kind: Kind | BodyKind, place: int, rng: random.Random) -> Request:
        varied = _varied_at(kind, place)
        if isinstance(kind, BodyKind):
            return self._own(index, kind, varied)
        window = self.calibration.window
        tokens = kind.input_tokens.low_tokens(window) if place else kind.input_tokens.longest(window)
        return self._build(index, _Shape(kind, tokens, varied, attachments.largest(kind)), rng)

    def _check_prompts_fit(self, kind: Kind) -> None:
        is_share = isinstance(kind.input_tokens.high, float)
        if is_share or not kind.weight:
            return
        window = self.calibration.window
        low, needed = kind.input_tokens.bounds(window)
        if kind.input_tokens.skewed:  # its tail is cut to fit, so only the median has to
            needed = low
        most = self.calibration.max_prompt
        if most and most < needed < window:
            raise TooLong(
                f"Prompts of {needed:,} tokens ({kind.name}) are above this server's limit of {most:,} for a prompt.",
                f"Use --input-tokens up to {most:,}.",
            )
        if needed < window:
            return
        which = "the context" if self.calibration.window_known else "the assumed context"
        raise TooLong(
            f"Prompts of {needed:,} tokens ({kind.name}) cannot fit {which} window of {window:,}.",
            f"Use --input-tokens below {window:,}, or --context-window if the window is larger.",
        )

    def _check_prefix_fits(self, kind: Kind) -> None:
        prefix = self._prefix_tokens(kind)
        prompt = kind.input_tokens.low_tokens(self.calibration.window)
        if prefix > prompt:
            raise Unfit(
                f"The shared prefix of {kind.name} ({prefix:,} tokens) is longer than its prompts ({prompt:,}).",
                "input_tokens includes the prefix: raise it, or shorten the prefix.",
            )

    def _check_attachments_fit(self, kind: Kind) -> None:
        """Only once they are measured. A text that is a share or a long tail gives way to them."""
        cost = self.most_attached(kind)
        if not (cost.measured and kind.weight):
            return
        text = prompts.tokens_for(prompts.MIN_WORDS, self.calibration)
        if not _gives_way(kind):
            text = max(text, kind.input_tokens.longest(self.calibration.window))
        room = longest_prompt(self.calibration)
        if text + cost.most > room:
            what = " and ".join(name for name in ("tools", "images") if getattr(kind, name))
            raise TooLong(
                f"The {what} of {kind.name} take up to {cost.most:,} tokens on this server. "
                f"With {text:,} of text, that is above the {room:,} that a prompt can have.",
                f"Use fewer or smaller {what}, a shorter text, or --context-window if the window is larger.",
            )

    def _build(self, index: int, shape: _Shape, rng: random.Random) -> Request:
        kind = shape.kind
        attached = shape.attached
        window = usable_window(self.calibration)
        cost = cost_of(attached, kind, self.calibration)
        tokens = shape.input_tokens
        if kind.input_tokens.skewed or (cost.most and _gives_way(kind)):  # it is cut where an answer still has room
            tokens = min(tokens, window - cost.most - answer_room(kind.output_tokens.low_tokens(window), window))
        tokens = min(tokens, longest_prompt(self.calibration) - cost.most)
        prompt = self._prompt(index, kind, tokens, rng, asks=not attached.tools)
        wanted = kind.output_tokens.draw(rng, self.calibration.window)
        params = attached.params(_params(kind, shape.varied), kind)
        text = prompt.text + attachments.ask(params, kind, rng)
        content = attached.content(text, f"{self.seed} {index}") if self.with_pixels else text
        return Request(
            index=index,
            kind=kind.name,
            varied=_label(shape.varied),
            messages=[{"role": "user", "content": content}],
            params=params,
            input_tokens=prompt.tokens + cost.tools + cost.images,
            output_tokens=answer_that_fits(wanted, prompt.tokens + cost.most, window),
            forced=True,
            estimated=bool(cost.most),
            fits=cost.measured,
            tool_tokens=cost.tools,
            image_tokens=cost.images,
        )

    def _prompt(self, index: int, kind: Kind, tokens: int, rng: random.Random, asks: bool) -> Sized:
        """After any shared prefix there are always a few words of the request's own, which make it unique."""
        words = prompts.words_for(tokens, self.calibration)
        prefix = kind.shared_prefix
        if prefix is None:
            return sized_prompt(prompts.prompt(self.seed, index, words, asks=asks), tokens, self.calibration)
        which = rng.randrange(prefix.pool)
        prefix_rng = random.Random(f"{self.seed} {which}")  # a prefix has one length, whoever draws it
        prefix_tokens = prefix.tokens.draw(prefix_rng, self.calibration.window)
        shared = round(prefix_tokens / self.calibration.tokens_per_word)
        if kind.input_tokens.skewed:  # half of its draws are below the length that was checked to fit
            words = max(words, shared + prompts.MIN_WORDS)
        shared = min(shared, words - prompts.MIN_WORDS)
        text = prompts.prompt(self.seed, index, words - shared, asks=asks)
        if shared:
            opening = prompts.filler(shared, self.seed, kind.name, which)
            text = f"{opening} {text}"
        return sized_prompt(text, tokens, self.calibration, shared)

    def _follow_up(self, first: Request, turn: int, kind: Kind, rng: random.Random) -> NextTurn:
        window = self.calibration.window
        drawn = kind.input_tokens.draw(rng, window)
        own = drawn - self._prefix_tokens(kind)  # only the first turn has the prefix
        tokens = min(own, longest_prompt(self.calibration))
        ask = attachments.ask(first.params, kind, rng)
        if kind.tools:  # they come with every turn
            tokens = min(tokens, self._room_beside_tools(first, kind))
        text = prompts.prompt(self.seed, first.index, prompts.words_for(tokens, self.calibration), turn, asks=not ask)
        prompt = sized_prompt(text, tokens, self.calibration)
        return NextTurn(
            text=prompt.text,
            input_tokens=prompt.tokens,
            output_tokens=kind.output_tokens.draw(rng, window),
            ask=ask,
        )

    def _room_beside_tools(self, first: Request, kind: Kind) -> int:
        window = usable_window(self.calibration)
        offered = Attachments(first.params.get("tools", []))
        room = window - answer_room(kind.output_tokens.low_tokens(window), window)
        return min(room, longest_prompt(self.calibration)) - cost_of(offered, kind, self.calibration).most

    def _hang_up_tokens(self, request: Request, cancel: Cancel, rng: random.Random) -> int | None:
        if rng.random() >= cancel.share:
            return None
        # The first request of a trial runs to its end, so that even a trial of three has an ok one to show.
        if request.index % BLOCK == 0 and cancel.share < 1:
            return None
        after = cancel.after_tokens.draw(rng, self.calibration.window)
        return min(after, request.output_tokens - 1) if request.output_tokens else after

    def _prefix_tokens(self, kind: Kind) -> int:
        if kind.shared_prefix is None:
            return 0
        return kind.shared_prefix.tokens.low_tokens(self.calibration.window)


def _gives_way(kind: Kind) -> bool:
    return kind.input_tokens.skewed or kind.input_tokens.has_share


def _smallest(kind: Kind, attached: Attachments) -> _Shape:
    """With tool_choice none a template may leave the tools out, so it takes another where the kind has one."""
    varied = _varied_at(kind, 0)
    if choices := kind.vary.get("tool_choice"):
        varied["tool_choice"] = next((choice for choice in choices if choice != "none"), "none")
    return _Shape(kind, 1, varied, attached)


def _varied_at(kind: AnyKind, place: int) -> Json:
    """The value at `place` in each list of `vary`. A short list starts again."""
    return {key: values[place % len(values)] for key, values in kind.vary.items()}


def _params(kind: Kind, varied: Json) -> Json:
    """A varied value replaces a fixed one, and null leaves the field out."""
    params: Json = kind.fixed
    for key, value in varied.items():
        params.pop(key, None)
        if value is not None:
            params[key] = value
    return params


def _label(varied: Json) -> str | None:
    if not varied:
        return None
    pairs = [f"{key}={clip(_compact_json(value), _LABEL_WIDTH)}" for key, value in varied.items()]
    return " ".join(pairs)


# A profile with one of its lengths set by a ramp's level.


_NO_WINDOW = 1 << 40  # tokens


def without_limits(calibration: Calibration) -> Calibration:
    """The limits are what is being tested, so nothing is cut to fit them, and no refusal is excused by them."""
    return replace(calibration, window=_NO_WINDOW, window_known=True, max_prompt=None, margin=0)


def stretched(source: Synthetic, axis: Axis, tokens: int) -> Synthetic:
    window = source.calibration.window
    kinds = [_at(kind, axis, tokens, window) if isinstance(kind, Kind) else kind for kind in source.profile.requests]
    profile: Profile = source.profile.model_copy(update={"requests": kinds})
    return Synthetic(profile, source.seed, without_limits(source.calibration), source.dialect)


def _at(kind: Kind, axis: Axis, tokens: int, window: int) -> Kind:
    lengths = {
        "input_tokens": _in_tokens(kind.input_tokens, window),
        "output_tokens": _in_tokens(kind.output_tokens, window),
        axis.length: Length(tokens, tokens),
        "turns": Length(1, 1),  # a later one would be longer than the level
    }
    return kind.model_copy(update=lengths)


def _in_tokens(length: Length, window: int) -> Length:
    """A share is of the real window."""
    return Length(*length.bounds(window), length.skewed)


@dataclass(frozen=True)
class ByTrial:
    """The requests of a stored ramp whose trials each had a length of their own."""

    source: Synthetic
    axis: Axis
    lengths: dict[int, int]  # by block of indexes

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request | Skipped]:
        tokens = self.lengths.get(first // BLOCK)
        source: Source = stretched(self.source, self.axis, tokens) if tokens else self.source
        return source.requests(first, part, parts)
