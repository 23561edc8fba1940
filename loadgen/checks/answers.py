"""What a check is given, and what it is."""

import json
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from loadgen.model.answers import IdleAnswer
from loadgen.model.format import Json
from loadgen.model.request import Request
from loadgen.protocols.answer import Answer, Choice, Usage
from loadgen.protocols.discovery import field, objects
from loadgen.protocols.protocol import Content
from loadgen.workload.prompts import markers_in

# What a check is given, and what it is.


@dataclass
class Answered:
    request: Request
    options: Json  # the fields of its body, less the prompt
    answer: Answer
    seed: int  # the run's, from which every request's marker follows
    idle: IdleAnswer | None = None  # what the idle server said, if it is a canary

    @cached_property
    def choices(self) -> list[Choice]:
        return [choice for choice in self.answer.choices.values() if choice.begun]

    @cached_property
    def texts(self) -> list[str]:
        """The content, the reasoning and the tool calls of every choice."""
        parts = []
        for choice in self.answer.choices.values():
            parts += [choice.text, choice.reasoning, *(call.arguments for call in choice.calls.values())]
        return [part.decode(errors="replace") for part in parts if part]


class Check(NamedTuple):
    name: str  # a form of a check, with habits of its own, is `check/form`
    find: Callable[[Answered], str | None]  # what it saw, or None for an answer that looks fine
    error: str  # of a request that it fails. It has no excerpt, so that one fault has one signature.
    outcome: str = "corrupted"
    sampled: bool = True  # an unlucky draw of tokens could explain it
    tied: bool = False  # so could a near tie that batching flipped
    certain: bool = False  # nothing healthy could, so it needs no inquest
    on_request: bool = False  # it is on only with --check-content
    reads: tuple[Content, ...] = ("text",)
    unless_forced: bool = False  # where lengths can be forced, the reader finds the same fault for certain
    judges_canaries: bool = False  # every canary passes it when idle. One may well fail another check, by looping.


# Fewer choices than `n`. One that began and never finished needs no check: it is plainly cut short.


def missing_choices(answered: Answered) -> str | None:
    wanted = answered.options.get("n")
    if type(wanted) is not int or not answered.answer.needs_finish:
        return None
    got = len(answered.choices)
    return f"{got} of {wanted} choices" if got < wanted else None


# One request's text in another's answer.


def foreign_text(answered: Answered) -> str | None:
    """A marker has a checksum, so no model writes one by chance."""
    body = answered.request.body or b""
    for text in answered.texts:
        for marker in markers_in(answered.seed, text):
            if marker.encode() not in body:
                return marker
    return None


# An answer with nothing in it.


def empty_answer(answered: Answered) -> str | None:
    if answered.answer.usage.reasoning_tokens and answered.answer.first.finish == "length":
        return None  # it spent its limit on reasoning, which some servers count and do not show
    for choice in answered.choices:
        if not (choice.calls or choice.text.strip() or choice.reasoning.strip()):
            return f"no text, and the finish reason {choice.finish!r}"
    return None


# The output of a model whose numbers have gone bad: one token over and over, or tokens drawn at random.


_TAIL = 400  # characters. Numbers that have gone bad stay so, and the end is enough.
_LONGEST_TOKEN = 24
# Prose has dots and round numbers, so a short run counts only where it fills the answer.
_FEWEST_REPEATS = 6
_LONG_REPEATS = 8
_NEAR = 48  # characters: a salad that began late is not diluted by what came before
_FILLED_SHARE = 0.75
_RUN = re.compile(rf"(.{{1,{_LONGEST_TOKEN}}}?)\1{{{_FEWEST_REPEATS - 1},}}", re.S)
_NO_WORD = re.compile(r"[\W\d_]+|\s*<.*>")
# A few replacement characters are only tokens that split a character.
_FEWEST_BROKEN = 4
_BROKEN_SHARE = 0.1
# A translation quotes another script or two. A salad changes between many, all the time.
_FEWEST_SCRIPTS = 4
_CHARACTERS_A_CHANGE = 12
_WRITTEN_TOGETHER = {"HIRAGANA": "CJK", "KATAKANA": "CJK", "KATAKANA-HIRAGANA": "CJK", "FULLWIDTH": "CJK"}


def find_marks(answered: Answered) -> str | None:
    """NaN logits pick the first token of the vocabulary, which is a mark such as "!" or <unk>."""
    return _first(answered, lambda tail: _NO_WORD.fullmatch(_repeated_at_end(tail)))


def find_loop(answered: Answered) -> str | None:
    return _first(answered, lambda tail: (token := _repeated_at_end(tail)) and not _NO_WORD.fullmatch(token))


def find_salad(answered: Answered) -> str | None:
    return _first(answered, lambda tail: _is_salad(tail) or _is_salad(tail[-_NEAR:]))


def _first(answered: Answered, is_garbage: Callable[[str], object]) -> str | None:
    return next(filter(is_garbage, (text[-_TAIL:] for text in answered.texts)), None)


def opens_as_garbage(text: str) -> bool:
    """A word may be cut in two at its start."""
    return any(_RUN.match(text, start) for start in range(_FEWEST_REPEATS)) or _is_salad(text[:_NEAR])


def _repeated_at_end(text: str) -> str:
    """The token, or nothing."""
    run = _RUN.match(text[::-1])
    if run and run.end() >= min(_FILLED_SHARE * len(text), _LONG_REPEATS * len(run[1])):
        return run[1][::-1]
    return ""


def _is_salad(text: str) -> bool:
    if text.isascii():
        return False
    if text.count("\ufffd") >= max(_FEWEST_BROKEN, _BROKEN_SHARE * len(text)):
        return True
    scripts = [_script(character) for character in text if character.isalpha() or character == "\ufffd"]
    changes = sum(before != after for before, after in pairwise(scripts))
    return len(set(scripts)) >= _FEWEST_SCRIPTS and changes * _CHARACTERS_A_CHANGE >= len(text)


def _script(letter: str) -> str:
    name = unicodedata.name(letter, "").partition(" ")[0]
    return _WRITTEN_TOGETHER.get(name, name)


# Logprobs that were asked for, and are missing or not numbers.


_FEWEST_SCORED = 0.5  # of the chunks: a parser may split a token in two, or hold its text back
_SLACK_TOKENS = 2


def bad_logprobs(answered: Answered) -> str | None:
    asked = answered.options.get("logprobs")
    if asked is None or asked is False or answered.options.get("echo"):  # a prompt's first token has none
        return None
    for choice in answered.choices:
        if choice.has_nan:
            return "a logprob is NaN or null"
        if choice.text and not choice.tokens:
            return "there are none"
        chunks = len(choice.stamps) - choice.thoughts
        if choice.text and not choice.calls and choice.scored < _FEWEST_SCORED * chunks - _SLACK_TOKENS:
            return f"{choice.scored} came with {chunks} pieces of text"
    return None


# An answer or a tool call that was to follow a JSON Schema, and does not.


_SCHEMAS_KEPT = 64
_ANY_JSON: Json = {}
_OPENING = re.compile(r'[\[{"\d-]|true|false|null')


def schema_violation(answered: Answered) -> str | None:
    """One that ran into its limit or a stop string is rightly unfinished, as long as it began as JSON."""
    options = answered.options
    schema = schema_wanted(options)
    if options.get("stop") or (schema is None and not options.get("tools")):
        return None
    for choice in answered.choices:
        problem = _in_opening(choice, schema) if choice.finish == "length" else _in_choice(choice, schema, options)
        if problem:
            return problem
    return None


def _in_opening(choice: Choice, schema: Any) -> str | None:
    """A grammar that was dropped leaves prose, which runs to the limit."""
    text = choice.text.decode(errors="replace").lstrip()
    if schema is None or not text or _OPENING.match(text):
        return None
    return f"not JSON: {text}"


def _in_choice(choice: Choice, schema: Any, options: Json) -> str | None:
    if not choice.calls:
        return None if schema is None else _problem(choice.text, schema)
    functions = [field(tool, "function") for tool in objects(options.get("tools"))]
    tools = {str(field(function, "name")): field(function, "parameters") for function in functions}
    for call in choice.calls.values():
        if call.name not in tools:
            return f"there is no tool named {call.name!r}"
        if problem := _problem(call.arguments or b"{}", tools[call.name] or _ANY_JSON):
            return problem
    return None


def schema_wanted(options: Json) -> Any:
    """None if the request does not ask for JSON."""
    form = options.get("response_format")
    if "json" in str(field(form, "type")):
        return field(field(form, "json_schema"), "schema") or field(form, "schema") or _ANY_JSON
    named = (options.get("guided_json"), options.get("json_schema"), field(options.get("structured_outputs"), "json"))
    return next((schema for schema in named if schema is not None), None)


def _problem(data: bytes | bytearray, schema: Any) -> str | None:
    text = data.decode(errors="replace")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return f"not JSON: {text}"
    try:
        error = next(_validator(schema if isinstance(schema, str) else json.dumps(schema)).iter_errors(value), None)
    except Exception:  # a schema that the library cannot follow says nothing against the answer
        return None
    return f"{error.message}: {text}" if error else None


@lru_cache(_SCHEMAS_KEPT)
def _validator(written: str) -> Any:
    # Imported here, since it takes a tenth of a second and most runs have no schema.
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    schema = json.loads(written)
    # An empty registry, so that no `$ref` is ever fetched.
    return validator_for(schema, Draft202012Validator)(schema, registry=Registry())


# Text after a stop string.


_CONTEXT = 40  # characters shown before it


def text_after_stop(answered: Answered) -> str | None:
    """Some servers keep the stop string, with the rest of its last token. So a further word must follow."""
    options = answered.options
    asked = options.get("stop") or options.get("stop_words") or options.get("sampling_param_stop")
    if not asked or options.get("echo"):
        return None
    stops = [stop for stop in (asked if isinstance(asked, list) else [asked]) if stop and isinstance(stop, str)]
    for choice in answered.choices:
        text = choice.text.decode(errors="replace")
        for stop in stops:
            before, _, after = text.partition(stop)
            if len(f"x{after}".split()) > 1:
                return f"{stop!r} in: {before[-_CONTEXT:]}{stop}{after}"
    return None


# Token counts that contradict the request, the stream or each other.

_FEWEST_COUNTED = 0.7  # of the chunks: a parser may split a token in two
_MOST_TOKENS_A_BYTE = 2  # no tokenizer needs more than one, but some tokens are never shown
# How far a prompt's count may be from the length that it was built for. Where that is a guess, twice or half.
_PROMPT_FACTOR = 1.25
_GUESSED_FACTOR = 3.0
_TEMPLATE_TOKENS = 16
_EARLY_SHARE = 0.5  # of the limit. Hidden reasoning may take some of it and not be counted.


def wrong_usage(answered: Answered) -> str | None:
    answer = answered.answer
    return _of_output(answered, answer) or _of_input(answered.request, answer.usage) or _of_sums(answer.usage)


def find_early_limit(answered: Answered) -> str | None:
    """A full window, or a cap of the server's own, gives the same when idle."""
    answer = answered.answer
    counted = answer.usage.output_tokens
    allowed = answered.request.answer_tokens
    if counted and answer.first.finish == "length" and counted + _SLACK_TOKENS < _EARLY_SHARE * allowed:
        return f"it ended at its limit after {counted} of {allowed} tokens"
    return None


def _of_output(answered: Answered, answer: Answer) -> str | None:
    counted = answer.usage.output_tokens
    if counted is None:
        return None
    choices = answered.choices
    shown = counted - (answer.usage.reasoning_tokens or 0)  # some leave reasoning out of the limit
    allowed = answered.request.answer_tokens * len(choices)
    if allowed and shown > allowed + _SLACK_TOKENS * len(choices):
        return f"{counted} tokens were counted, where {allowed} were allowed"
    # A chunk takes a token, and so does a word.
    chunks = sum(max(len(choice.stamps), len(bytes(choice.text).split())) for choice in choices)
    if chunks and (not counted or counted < _FEWEST_COUNTED * chunks - _SLACK_TOKENS):
        return f"{counted} tokens were counted, and at least {chunks} came"
    size = answer.chunks + sum(len(text.encode()) for text in answered.texts)
    if chunks and shown > _MOST_TOKENS_A_BYTE * size + _TEMPLATE_TOKENS:
        return f"{counted} tokens were counted, far more than the text holds"
    return None


def _of_input(request: Request, usage: Usage) -> str | None:
    counted = usage.input_tokens
    if counted is None:
        return None
    built = request.input_tokens
    guessed = request.has_own_prompt or request.estimated or request.turn
    guessed = guessed or request.api is not None  # only one protocol's template was measured
    factor = _GUESSED_FACTOR if guessed else _PROMPT_FACTOR
    too_few = counted < built / factor - _TEMPLATE_TOKENS
    too_many = not guessed and counted > built * factor + _TEMPLATE_TOKENS  # a user's own may hold images or tools
    if too_few or too_many or not counted:
        return f"a prompt of {built} tokens was counted as {counted}"
    return None


def _of_sums(usage: Usage) -> str | None:
    if usage.input_tokens is None:
        return None
    if (usage.cached_tokens or 0) > usage.input_tokens:
        return f"{usage.cached_tokens} of {usage.input_tokens} prompt tokens were cached"
    both = usage.input_tokens + (usage.output_tokens or 0)
    if usage.total_tokens not in (None, both, both + (usage.reasoning_tokens or 0)):
        return f"the total is {usage.total_tokens}, and its parts make {both}"
    return None


# Embeddings that are missing, misshapen or not numbers.


def find_broken(answered: Answered) -> str | None:
    vectors = answered.answer.vectors
    if not vectors:
        return None
    if len(vectors.places) != vectors.wanted:
        return f"{len(vectors.places)} vectors for {vectors.wanted} inputs"
    if set(vectors.places) != set(range(vectors.wanted)):
        return "the indexes of the vectors are not those of the inputs"
    if len(vectors.sizes) > 1 or 0 in vectors.sizes:
        return f"vectors have had the sizes {sorted(vectors.sizes)}"
    if not all(map(math.isfinite, vectors.lengths)):
        return "a vector holds NaN, null or infinity"
    return None


def find_zero(answered: Answered) -> str | None:
    """Some servers give one for an input that has no tokens."""
    vectors = answered.answer.vectors
    return "a vector is all zeros" if vectors and 0 in vectors.lengths else None


def find_alike(answered: Answered) -> str | None:
    """Inputs that are cut to the same opening rightly get the same."""
    vectors = answered.answer.vectors
    return "different inputs have the same vector" if vectors and vectors.all_alike else None
