"""repro.py, which holds only what its failure needs."""

import keyword
import re
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from loadgen.model.endpoint import Dialect, Job, Tensor
from loadgen.model.format import Json
from loadgen.model.record import OVERDUE
from loadgen.model.request import Request
from loadgen.protocols.bodies import PROMPTS, choices_wanted, is_streamed, options
from loadgen.protocols.table import protocol_named
from loadgen.repro.calls import FACTS, Call, Calls, Loop, NewWave, Step, as_written
from loadgen.repro.case import Reproducer
from loadgen.repro.literals import (
    INDENT,
    WIDTH,
    Code,
    Group,
    assignment,
    labelled,
    laid_out,
    literal,
    template,
    text_part,
)

# How both scripts reach the server.


_USUAL_PATHS = "(/v1|/v2(/models/.*)?)?(/chat)?(/completions|/models)?/?$"


class Access(NamedTuple):
    known_path: str  # a pattern for what follows a gateway's prefix in a URL
    own_headers: dict[str, str]  # that the protocol needs
    key_headers: list[str]  # that take the bare key
    has_secrets: bool  # headers that the script must be given


def access_of(job: Job) -> Access:
    protocol = protocol_named(job.dialect.api)
    own = protocol.headers(None)
    route = protocol.example_path.removeprefix("/v1")
    return Access(
        known_path=_USUAL_PATHS if protocol.is_usual else f"(/v1)?({route}|/api/generate|/models)?/?$",
        own_headers=own,
        key_headers=[name for name in protocol.headers("key") if name not in own],
        has_secrets=job.target.headers != own,
    )


# What a reproducer has to say differently for Triton's gRPC port.


_ENDLESS = 1_000_000  # messages, which no honest answer has


class Grpc(NamedTuple):
    model: str
    version: str
    inputs: dict[str, Tensor]  # those that the script sends
    endless: int = _ENDLESS


def grpc_facts(dialect: Dialect, calls: Calls) -> Grpc:
    bodies = [call.body for call in calls.every]
    nested = [body["parameters"] for body in bodies if isinstance(body.get("parameters"), dict)]
    sent = {name for fields in (*bodies, *nested) for name in fields}
    inputs = {name: tensor for name, tensor in dialect.tensors.items() if name in sent}
    return Grpc(dialect.model or "", dialect.root.partition("/versions/")[2], inputs)


def issue_over_grpc(issue: str, dialect: Dialect) -> str:
    """The report that was written for generate, whose bodies these requests have."""
    method = "ModelStreamInfer" if dialect.decoupled else "ModelInfer"
    lines = issue.split("\n")
    for place, line in enumerate(lines):
        if line.startswith("POST /v2/models/"):
            lines[place] = re.sub(r"POST .*/generate(\\?_stream)?", f"gRPC {method}, with these inputs", line, count=1)
        elif line.startswith("- `repro.py` needs only Python"):
            lines[place] = line.replace("only Python", "Python with `grpclib` and `protobuf`")
    return "\n".join(lines)


# `ask` and `USUAL` in repro.py: what requests share is stated once, so that each shows how it differs.


_NAME = re.compile(r"[a-z][a-z0-9_]*")
_ROLES = ("user", "assistant")
_CONVERSATION = '[{"role": ["user", "assistant"][n % 2], "content": turn} for n, turn in enumerate(turns)]'


class Asking:
    def __init__(self, bodies: list[Json], others: list[Json]) -> None:
        """`bodies`: the case's, as often as they are written. `others` have no say in what is usual."""
        self._field = next((name for name in bodies[0] if name in PROMPTS), PROMPTS[0])
        own = [body for body in bodies if self._fits(body)]
        asked = own + [body for body in others if self._fits(body)]
        self._turns = {len(self._prompts(body)) for body in asked}
        self._always = _common([self._options(body) for body in asked], len(asked))
        rest = [_without(self._options(body), self._always) for body in own]
        usual = _common(rest, len(rest) // 2 + 1)
        self._usual = usual if sum(_holds(options, usual) for options in rest) > 1 else {}

    def definitions(self) -> list[str]:
        if not self._turns:
            return []
        prompt: Any = Code("prompt")
        lines = [f"def ask({'prompt=None' if 0 in self._turns else 'prompt'}, **fields):"]
        if max(self._turns) > 1:
            prompt = Code("messages")
            lines = ["def ask(*turns, **fields):", f"{INDENT}messages = {_CONVERSATION}"]
        elif self._field == "messages":
            prompt = [{"role": "user", "content": prompt}]
        body = Group("{", [*labelled(self._always | {self._field: prompt}), ("**", Code("fields"))], "}")
        lines += [f"{INDENT}return {laid_out(body, len(f'{INDENT}return '))}", ""]
        return [*lines, assignment("USUAL", self._usual)] if self._usual else lines

    def written(self, body: Json) -> Any:
        """A call of `ask`, or the body itself where `ask` could not make it."""
        if not self._fits(body):
            return body
        prompts = self._prompts(body)
        fields = _without(self._options(body), self._always)
        usual = [("**", Code("USUAL"))] if self._usual and _holds(fields, self._usual) else []
        if usual:
            fields = _without(fields, self._usual)
        if not prompts:
            fields[self._field] = body[self._field]
        named = [(f"{name}=", value) for name, value in fields.items()]
        return Group("ask(", [*(("", prompt) for prompt in prompts), *usual, *named], ")")

    def _fits(self, body: Json) -> bool:
        names = self._options(body)
        are_words = all(_NAME.fullmatch(name) and not keyword.iskeyword(name) for name in names)
        return self._field in body and are_words and "prompt" not in names

    def _options(self, body: Json) -> Json:
        return _without(body, {self._field: None})

    def _prompts(self, body: Json) -> list[Any]:
        """None for messages that are more than turns of the user and the assistant."""
        prompt = body[self._field]
        if self._field != "messages":
            return [prompt]
        if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
            return []
        turns = [message.get("content") for message in prompt]
        rebuilt = [{"role": _ROLES[place % 2], "content": turn} for place, turn in enumerate(turns)]
        return turns if literal(rebuilt) == literal(prompt) else []


def _common(every: list[Json], fewest: int) -> Json:
    """The fields that this many have alike. They are compared as source, since to Python True is 1."""
    counts = Counter((name, literal(value)) for fields in every for name, value in fields.items())
    return {name: value for fields in every for name, value in fields.items() if counts[name, literal(value)] >= fewest}


def _holds(fields: Json, some: Json) -> bool:
    return all(name in fields and literal(fields[name]) == literal(value) for name, value in some.items())


def _without(fields: Json, some: Json) -> Json:
    return {name: value for name, value in fields.items() if name not in some}


# What the check in repro.py must know, which is only what the judged requests can bring about.


_TYPES = {
    "object": "[dict]",
    "array": "[list]",
    "string": "[str]",
    "integer": "[int]",
    "number": "[int, float]",
    "boolean": "[bool]",
    "null": "[type(None)]",
}
_TOOL_SCHEMAS = ("parameters", "input_schema")
_LONGEST_FACT = 40  # characters that fit into a line of the check


class Keywords(NamedTuple):
    """Of JSON Schema. A property with a keyword's name counts too, which only costs a line."""

    used: set[str]
    types: dict[str, str]  # the source of Python's for each. Empty if one is unknown.
    type_lists: bool
    open_ended: bool  # additional properties have a schema
    bare: bool  # a part may be true, false or a list


class Judging(NamedTuple):
    facts: dict[str, str]  # the source of each
    carried: set[str]  # the facts that differ, and so go with each request
    schema: Any  # the one that all share, or None
    shapes: set[str]  # where a choice has its text: delta, message or text
    streamed: set[bool]
    several: bool  # choices
    tools: bool
    keywords: Keywords


def judging(calls: Calls, dialect: Dialect) -> Judging:
    protocol = protocol_named(dialect.api)
    case = [call for wave in calls.waves for call in wave]
    judged = [call for call in case if "watch" in call.extras] or case
    judged += [calls.reference] if calls.reference else []
    facts = {name: _source(name, judged, dialect) for name in FACTS if name in judged[0].extras}
    schemas = [call.extras.get("schema") for call in judged]
    tools = [call.body["tools"] for call in judged if call.body.get("tools")]
    return Judging(
        facts={name: source or f'request["{name}"]' for name, source in facts.items()},
        carried={name for name, source in facts.items() if not source},
        schema=schemas[0] if facts.get("schema") == "SCHEMA" else None,
        shapes={_shape(call) if protocol.is_usual else "delta" for call in judged},
        streamed={is_streamed(call.body) for call in judged},
        several=any(protocol.in_chat_terms(options(call.body)).get("n") not in (None, 1) for call in judged),
        tools=bool(tools),
        keywords=_keywords([schemas, [item for name, item in _fields(tools) if name in _TOOL_SCHEMAS]]),
    )


def _source(name: str, judged: list[Call], dialect: Dialect) -> str | None:
    """None if only the request itself can say."""
    values = {literal(call.extras[name]) for call in judged}
    if len(values) == 1 and name == "schema" and values != {"None"}:
        return "SCHEMA"
    if len(values) == 1 and len(value := values.pop()) <= _LONGEST_FACT:
        return value
    limit, force = dialect.limit_field, dialect.force_field
    if name == "forced" and force and all(_forced(call, limit, force) == call.extras[name] for call in judged):
        return f"body[{literal(limit)}] if body.get({literal(force)}) else 0"
    return None


def _forced(call: Call, limit: str, force: str) -> Any:
    return call.body.get(limit) if call.body.get(force) else 0


def _shape(call: Call) -> str:
    if "messages" not in call.body:
        return "text"
    return "delta" if is_streamed(call.body) else "message"


def _keywords(schemas: Any) -> Keywords:
    fields = list(_fields(schemas))
    given = [item for name, item in fields if name == "type" and not isinstance(item, dict)]
    names = [str(name) for item in given for name in (item if isinstance(item, list) else [item])]
    parts = [part for name, item in fields if name != "additionalProperties" for part in _parts(name, item)]
    return Keywords(
        used={name for name, _ in fields},
        types={name: _TYPES[name] for name in names} if set(names) <= set(_TYPES) else {},
        type_lists=any(isinstance(item, list) for item in given),
        open_ended=any(name == "additionalProperties" and isinstance(item, dict) for name, item in fields),
        bare=any(isinstance(part, bool | list) for part in parts) or any(isinstance(each, bool) for each in schemas[0]),
    )


def _parts(keyword: str, value: Any) -> list[Any]:
    """The schemas right under a keyword."""
    if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
        return list(value.values())
    if keyword in ("allOf", "anyOf", "oneOf") and isinstance(value, list):
        return value
    return [value] if keyword == "items" else []


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    """At any depth."""
    if isinstance(value, dict):
        yield from value.items()
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _fields(item)


# The top of repro.py: its requests.


def listing(calls: Calls, steps: list[Step], carried: Collection[str], schema: Any) -> str:
    """`carried`: the extras that go with each request, which is then more than its body. `schema` gets a name."""
    others = {"REFERENCE": calls.reference, "PROBE": calls.probe}
    named = {name: as_written(call) for name, call in others.items() if call}
    writer = _Writer(list(_calls_in(steps)), list(named.values()), carried, schema)
    lines = writer.definitions()
    lines += writer.waves(steps) if calls.in_waves else writer.requests(_unparted(steps))
    lines += [assignment(name, writer.request(call)) for name, call in named.items()]
    return "\n".join(lines)


def watched(calls: Calls) -> str:
    """The source of a list of the requests whose answers are judged."""
    case = [call for wave in calls.waves for call in wave]
    places = [place for place, call in enumerate(case) if "watch" in call.extras]
    every = "sum(WAVES, [])" if calls.in_waves else "REQUESTS"
    if len(places) == len(case):
        return every if calls.in_waves else "list(REQUESTS)"  # a copy, since some may be set aside
    if places and places[-1] - places[0] == len(places) - 1:
        return f"{every}[{places[0]}:{places[-1] + 1}]"
    head = f"[{every}[place] for place in "
    return f"{head}{laid_out(places, len('WATCHED = ' + head))}]"


class _Writer:
    def __init__(self, calls: list[Call], others: list[Call], carried: Collection[str], schema: Any) -> None:
        self._carried = carried
        self._schema = schema
        self._asking = Asking([self._named(call.body) for call in calls], [call.body for call in others])

    def definitions(self) -> list[str]:
        lines = self._asking.definitions()
        if self._schema is not None:  # `ask` or USUAL may hold it
            lines.insert(0, assignment("SCHEMA", self._schema) + "\n")
        return lines

    def request(self, call: Call) -> Any:
        body = self._asking.written(self._named(call.body))
        extras = {name: value for name, value in call.extras.items() if name in self._carried}
        return extras | {"body": body} if self._carried else body

    def requests(self, steps: list[Step]) -> list[str]:
        first, *rest = self._statements(steps, "REQUESTS", "")
        opening = ["REQUESTS = []", first] if first.startswith("for") else [first.replace("+=", "=", 1)]
        return [*opening, *rest]

    def waves(self, steps: list[Step]) -> list[str]:
        runs = _runs(steps)
        if any(isinstance(run, Loop) for _, run in runs):
            return ["WAVES = []", *self._statements(steps, "WAVES[-1]", "")]
        waves = [list(map(self.request, run)) for _, run in runs if isinstance(run, list)]
        return _list("WAVES = [", waves, "]", "")

    def _statements(self, steps: list[Step], target: str, indent: str) -> list[str]:
        lines = []
        for opens, run in _runs(steps):
            match run:
                case Loop(rounds, [Call() as call], []):
                    lines += _repeated(f"{target} += [", self.request(call), f"for _ in range({rounds})", indent)
                case Loop(rounds, inner, shared):
                    lines.append(f"{indent}for _ in range({rounds}):")
                    lines += [f"{indent}{INDENT}{text_part(opening)} = next(OPENINGS)" for opening in shared]
                    lines += self._statements(inner, target, indent + INDENT)
                case _:
                    head, tail = ("WAVES.append([", "])") if opens else (f"{target} += [", "]")
                    lines += _list(head, list(map(self.request, run)), tail, indent)
        return lines

    def _named(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._named, value))
        if not isinstance(value, dict):
            return value
        return {key: Code("SCHEMA") if self._is_schema(item) else self._named(item) for key, item in value.items()}

    def _is_schema(self, value: Any) -> bool:
        return bool(self._schema) and isinstance(value, dict) and literal(value) == literal(self._schema)


def _list(head: str, members: list[Any], tail: str, indent: str) -> list[str]:
    """Each member begins a line."""
    if len(members) < 2 and len(line := indent + head + "".join(map(literal, members)) + tail) <= WIDTH:
        return [line]
    inner = indent + INDENT
    return [indent + head, *(f"{inner}{laid_out(member, len(inner))}," for member in members), indent + tail]


def _repeated(head: str, member: Any, clause: str, indent: str) -> list[str]:
    if len(line := f"{indent}{head}{literal(member)} {clause}]") <= WIDTH:
        return [line]
    inner = indent + INDENT
    return [indent + head, inner + laid_out(member, len(inner)), inner + clause, f"{indent}]"]


def _runs(steps: list[Step]) -> list[tuple[bool, Loop | list[Call]]]:
    """Each loop, and each run of requests with whether it opens a wave."""
    runs: list[tuple[bool, Loop | list[Call]]] = []
    for step in steps:
        if isinstance(step, NewWave):
            runs.append((True, []))
        elif isinstance(step, Loop):
            runs.append((False, step))
        elif runs and isinstance(last := runs[-1][1], list):
            last.append(step)
        else:
            runs.append((False, [step]))
    return runs


def _unparted(steps: list[Step]) -> list[Step]:
    """For a script that sends all of them together, or each alone."""
    kept = [step for step in steps if not isinstance(step, NewWave)]
    return [Loop(step.rounds, _unparted(step.steps), step.shared) if isinstance(step, Loop) else step for step in kept]


def _calls_in(steps: list[Step]) -> Iterator[Call]:
    for step in steps:
        if isinstance(step, Loop):
            yield from _calls_in(step.steps)
        elif isinstance(step, Call):
            yield step


# repro.py, which holds only what its failure needs.


_NEED_THREADS = {"hang_up_s", "hang_up_tokens", "pause_s"}
_BUFFERED_TOKENS = 256  # a socket holds an answer of this length until the script comes to read it
_UNLIMITED_TOKENS = 65_536  # stands in for the limit of a request that has none
_EVENTS_A_TOKEN = 2  # a parser may split one
_SHORT_ERROR = 300  # characters. Even with all of them escaped, it fits the end that a script keeps.
_PATTERN_WIDTH = WIDTH - len('    r""')


def python_script(job: Job, reproducer: Reproducer, calls: Calls, steps: list[Step]) -> str:
    sought = reproducer.sought
    target = job.target
    protocol = protocol_named(job.dialect.api)
    access = access_of(job)
    judged = judging(calls, job.dialect)
    extras = calls.extras - {"watch", *FACTS} | judged.carried
    requests = listing(calls, steps, extras, judged.schema)
    return template("repro_grpc.py.j2" if target.is_grpc else "repro.py.j2").render(
        dialect=job.dialect,
        grpc=grpc_facts(job.dialect, calls),
        requests=requests,
        openings="next(OPENINGS)" in requests,
        in_waves=calls.in_waves,
        reference=bool(calls.reference),
        watched=watched(calls),
        judged=judged,
        route=calls.route,
        extras=extras,
        body='request["body"]' if extras else "request",
        raw_utf8=reproducer.has_raw_utf8,
        pattern=_in_lines(sought.pattern),
        sought=sought,
        flaw=sought.flaw,
        salad=sought.check == "garbage" and "salad" in (reproducer.failure.message or ""),
        finds_error=_is_buried(reproducer),
        attempts=reproducer.attempts,
        strikes=reproducer.strikes,
        lasting=reproducer.failure.lasting,
        witness=reproducer.witness is not None,
        tries_alone=sought.compares and not reproducer.trusts_witness,
        ceiling=reproducer.ceiling,
        crowded=calls.crowded,
        most_events=max(map(_most_events, reproducer.case)),
        threads=calls.crowded and bool(extras & _NEED_THREADS or reproducer.ceiling or _overflows(reproducer)),
        wait_s=round(wait_s(job, reproducer), 1),
        patience_s=round(reproducer.patience_s, 1),
        stall_s=job.timeouts.stall if reproducer.failure.outcome == "stalled" else None,
        total_s=job.timeouts.total if is_overdue(reproducer) else None,
        family=protocol.family,
        content=protocol.answers_with,
        translated=protocol.answers_with == "text" and not protocol.is_usual,
        framing=job.dialect.framing,
        vector_size=job.dialect.vector_size
        if all(call.body.keys() <= {"model", "input"} for call in calls.every)
        else 0,
        event_lines=protocol.event_lines,
        opening_events=protocol.opening_events,
        needs_finish=protocol.gives_finish_reason,
        logprob_fields=protocol.logprob_fields,
        calibration=job.calibration,
        cumulative=job.dialect.cumulative_text,
        tls=target.base.startswith(("https", "grpcs")),
        prefix=bool(urlsplit(target.base).path),
        known_path=access.known_path,
        headers=access.has_secrets,
        own_headers={"content-type": "application/json"} | access.own_headers,
        key_headers=access.key_headers,
        login=target.headers.get("authorization", "").startswith("Basic "),
        insecure=target.insecure,
        proxy=bool(target.proxy),
        query=bool(target.query),
    )


def wait_s(job: Job, reproducer: Reproducer) -> float:
    """How long an answer may take to begin. One that is not streamed begins when it is complete."""
    timeouts = job.timeouts
    if "first_token" in timeouts.defaults and not all(request.stream for request in reproducer.case):
        return timeouts.total
    return min(max(timeouts.first_token, 0 if "hang" in reproducer.sought.families else timeouts.stall), timeouts.total)


def is_overdue(reproducer: Reproducer) -> bool:
    """An answer that kept coming, and ran out of time."""
    failure = reproducer.failure
    return failure.outcome == "timeout" and (failure.message or "").startswith(OVERDUE)


def _is_buried(reproducer: Reproducer) -> bool:
    """Whether the end of an answer may not be enough to know the error by: it came in a stream, or it is long."""
    failure = reproducer.failure
    is_plain = (failure.status or 0) >= HTTPStatus.BAD_REQUEST and len(failure.message or "") <= _SHORT_ERROR
    return bool(reproducer.sought.errors) and not is_plain


def _most_events(request: Request) -> int:
    """Past this many, the events of an answer are no sign of life."""
    return _EVENTS_A_TOKEN * (request.output_tokens or _UNLIMITED_TOKENS) * choices_wanted(request.body)


def _overflows(reproducer: Reproducer) -> bool:
    """Whether an answer that waited for its turn to be read would hold the server up."""
    crowded = (request for wave in reproducer.waves for request in wave[1:])
    return any(request.stream and not 0 < request.answer_tokens <= _BUFFERED_TOKENS for request in crowded)


def _in_lines(pattern: str) -> list[str]:
    """It holds no quote. A raw string cannot end in a backslash, so lines break at spaces alone."""
    return textwrap.wrap(pattern, _PATTERN_WIDTH, drop_whitespace=False, break_long_words=False) or [""]
