"""The scripts of a hunt's cases: waves, history, other routes and hang-ups. Each is run for real."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from loadgen.model.endpoint import Dialect, Endpoint, Job, Target, Timeouts
from loadgen.model.failure import Failure, Occurrence
from loadgen.model.record import OVERDUE
from loadgen.model.request import CONTROL, PLAIN, Request
from loadgen.protocols.bodies import encode
from loadgen.repro.case import Reproducer, at_the_failure, lines_since, sought_in
from loadgen.repro.files import write_reproducer
from loadgen.session.wave import SILENCES
from loadgen.workload.prompts import marker
from tests.support import TOGETHER, repro, text_of

DIALECT = Dialect(api="chat", model="sim", server="vLLM", version="0.9")
JOB = Job(target=Target(base="http://host"), endpoint=Endpoint(dialect=DIALECT), timeouts=Timeouts(first_token=20))
RUN = SimpleNamespace(command="run", settings={"url": "host"}, given_options={})
STATE = SimpleNamespace(asked=SimpleNamespace(server_cmd="serve --fast"), run=RUN)
BOOM = Failure(outcome="server_error", message="slot 3 went boom", status=500, server_after="recovered")
CRASH = Failure(outcome="disconnected", message="reset", server_after="down")
GARBAGE = Failure(outcome="corrupted", message="a loop", check="garbage", excerpt="a a a", server_after="recovered")
HOSTILE = "'\"; touch pwned; $(touch pwned) `touch pwned` \\ \n é 😀 %s"


def ask(number, filler=9, ending="", **fields):
    text = " ".join(marker(0, number)) + " the" * filler + ending
    fields = {"kind": PLAIN, "output_tokens": 8, "params": {"temperature": 0}} | fields
    return encode(Request(index=number, messages=[{"role": "user", "content": text}], **fields), DIALECT)


def write(case, failure, job=JOB, **more):
    probe = Request(index=0, kind=CONTROL, output_tokens=4)
    sought = sought_in([Occurrence(failure)])
    fields = {"finding": "needs little", "repeats": 1, "log": [], "probe": probe, "patience_s": 20} | more
    write_reproducer(Path("found"), STATE, job, Reproducer(tuple(case), failure, sought, **fields))
    return Path("found/repro.py").read_text()


def curl(folder, url):
    done = subprocess.run(["sh", f"{folder}/repro.sh", url], capture_output=True, text=True, timeout=120)
    print(done.stdout)
    assert (done.stderr, done.stdout.startswith("Reproduced")) == ("", done.returncode == 1)
    return done.returncode


@pytest.fixture(autouse=True)
def one_attempt(monkeypatch):
    monkeypatch.setattr(Reproducer, "attempts", 1)


def sent_by(run, mock):
    server = mock(always=True)
    assert run("found", server.url) == 0
    return [call for call in server.calls if not text_of(call.body).endswith("the word yes")]


@pytest.mark.parametrize("run", [repro, curl])
def test_bodies_arrive_as_they_were(mock, run):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    tools = [{"type": "function", "function": {"name": "f", "description": "of the the the theme", "x": [image]}}]
    case = [
        ask(1, 40_000, HOSTILE, params={"tools": tools}),
        ask(2, stream=False, waits=True),
        ask(3, waits=True, at=0.01, params={"user": HOSTILE}),
    ]
    assert len(write(case, BOOM)) < 4000
    assert [call.body for call in sent_by(run, mock)] == [json.loads(request.body) for request in case]
    assert not Path("pwned").exists()


@pytest.mark.parametrize("run", [repro, curl])
def test_a_request_goes_to_its_own_route(sim, run):
    write([ask(1), ask(2, api="completions", waits=True)], BOOM)
    assert run("found", sim(**TOGETHER).url) == 0  # on the wrong route it would be refused


def test_a_long_history_is_a_loop_that_keeps_what_prompts_share(mock):
    def round_of(number):
        others = [ask(1000 + 10 * number + place, 20) for place in range(4)]
        return [ask(number, 30, waits=True), ask(number, 50, waits=True), ask(9999, 5), *others]

    assert len(write([request for number in range(10) for request in round_of(number)], BOOM).splitlines()) < 80
    texts = [text_of(call.body).split() for call in sent_by(repro, mock)]
    openings = {n: [" ".join(text[:4]) for text in texts if len(text) == 7 + n] for n in (30, 50, 5, 20)}
    assert openings[30] == openings[50]
    assert [len(set(each)) for each in openings.values()] == [10, 10, 1, 40]
    assert len({opening for each in openings.values() for opening in each}) == 51


def test_thousands_alike_make_a_short_script():
    assert len(write([ask(number, 500, ceiling=1) for number in range(3000)], CRASH).splitlines()) < 60


@pytest.mark.parametrize("run", [repro, curl])
def test_only_its_own_error_is_a_reproduction(mock, run):
    write([ask(number, waits=True) for number in range(3)], BOOM)
    servers = [mock(lambda call, said=said: call.reply(500, {"error": said})) for said in ("slot 12 went boom", "full")]
    assert [run("found", server.url) for server in servers] == [1, 2]


@pytest.mark.parametrize("run", [repro, curl])
def test_a_crash_needs_all_its_hang_ups(sim, run):
    early = ask(1, output_tokens=2000, hang_up_tokens=0, hang_up_s=0.2)
    write([early, ask(2, output_tokens=2000, hang_up_tokens=2, waits=True)], CRASH)
    url = sim("cancel=2:exit", ttft_ms=0, tpot_ms=5).url
    assert (run("found", url), run("found", url)) == (1, 2)


@pytest.mark.parametrize("run", [repro, curl])
def test_a_hang_is_waited_for_as_long_as_the_job_says(mock, run):
    job = Job(target=JOB.target, endpoint=JOB.endpoint, timeouts=Timeouts(first_token=0.2))
    write([ask(1, output_tokens=1)], Failure(outcome="timeout", message="no first token within 0.2 s"), job)
    assert run("found", mock(lambda call: call.hang()).url) == 1


def test_an_answer_that_is_wrong_only_from_the_cache_is_no_habit(sim):
    write([ask(1, 200), ask(1, 220, waits=True)], GARBAGE, witness=1)
    servers = [sim("prefix-hits=0:garbage", **TOGETHER), sim("always:garbage", **TOGETHER)]
    assert [repro("found", server.url) for server in servers] == [1, 0]


def test_there_is_no_shell_script_where_curl_would_be_unfaithful():
    write([ask(1)], BOOM)
    assert Path("found/repro.sh").exists()
    write([ask(1, read_pause_s=1)], BOOM)
    assert not Path("found/repro.sh").exists()
    assert "repro.sh" not in Path("found/issue.md").read_text()


def test_the_issue_tells_a_maintainer_what_to_do():
    log = ["ERROR no GPU 1", "Uvicorn running on :80", "batching", "ERROR slot 7 went boom", *["probe ok"] * 99, "end"]
    write([ask(number, 500) for number in range(20)], BOOM, log=log, title="Boom", irrelevant=("streaming",))
    issue = Path("found/issue.md").read_text()
    assert issue.startswith("# Boom")
    told = ("vLLM 0.9", "serve --fast", "20 times", "' the' 503 times", "- streaming", "batching\nERROR slot 7")
    assert [words for words in told if words not in issue] == []
    assert (issue.count('"messages"'), "no GPU" in issue, "\nend" in issue) == (1, False, False)


def test_the_log_of_a_trial_leaves_out_the_trials_before():
    log = lines_since(["a", "ERROR old", "b"], ["ERROR old", "b", "c", "FATAL new"])
    assert at_the_failure(log, CRASH).lines == ["c", "FATAL new"]


def test_answers_that_go_wrong_for_good_are_told_from_a_habit(sim):
    case = [ask(1, params={"top_k": 5}), ask(2, waits=True)]
    write(case, replace(GARBAGE, server_after="erroring"), witness=1)
    buggy = sim("param=top_k:poison", **TOGETHER).url
    assert [repro("found", url) for url in (buggy, buggy, sim(habit="loops", **TOGETHER).url)] == [1, 2, 0]


def test_a_ceiling_and_a_slow_reader_still_send_everything(mock):
    write([ask(number, ceiling=2, read_pause_s=0.01, at=0.01) for number in range(5)], BOOM)
    assert len(sent_by(repro, mock)) == 5


def wrong(check):
    return replace(GARBAGE, check=check)


def as_json(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}


CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
HANG = Failure(outcome="timeout", message="no first token within 20 s")
SIZES = {
    "crash": ([ask(1)], CRASH, 41),
    "error": ([ask(1), ask(2, params={"top_k": 5})], BOOM, 46),
    "hang": ([ask(1), ask(2, output_tokens=9)], HANG, 48),
    "hang-ups": ([ask(number, hang_up_tokens=1, waits=True) for number in range(5)], CRASH, 50),
    "hang-up in a crowd": ([ask(1, hang_up_tokens=1), ask(2)], CRASH, 62),
    "empty": ([ask(1), ask(2, 12)], wrong("empty"), 60),
    "garbage": ([ask(1), ask(2, 12)], GARBAGE, 62),
    "schema": ([ask(1), ask(2, params=as_json(CITY))], wrong("schema"), 76),
}


@pytest.mark.parametrize("name", SIZES)
def test_a_script_is_short(name):
    case, failure, most = SIZES[name]
    lines = write(case, failure, witness=1 if failure.check else None).splitlines()
    assert len(lines) <= most
    assert max(map(len, lines)) <= 110


def defined_by(script):
    names = {}
    exec(script[: script.index("def send(")], names)
    return names


def test_shared_fields_change_no_body():
    turns = [{"role": role, "content": "hi"} for role in ("user", "assistant", "user")]
    chats = [turns, [{"role": "system", "content": "be brief"}, *turns]]
    odd = [{"echo": True}, {"echo": 1}, {"echo": None}, {"class": 1}, {"a-b": 1}, {"prompt": "x"}, {"fields": 1}]
    case = [ask(1, params=params) for params in odd]
    case += [encode(Request(index=0, messages=messages, output_tokens=8), DIALECT) for messages in chats]
    written = [json.dumps(body, sort_keys=True) for body in defined_by(write(case, BOOM))["REQUESTS"]]
    assert written == [json.dumps(json.loads(request.body), sort_keys=True) for request in case]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (CITY | {"additionalProperties": False}, {"city": "Oslo"}, {"city": "Oslo", "more": 1}),
        ({"additionalProperties": {"type": "integer", "minimum": 2}}, {"a": 2.0}, {"a": 1}),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"type": ["string", "null"]}}}, [None], [True]),
        ({"anyOf": [{"const": 1}, {"type": "string", "pattern": "^a", "maxLength": 2}]}, "ab", "abc"),
        ({"properties": {"a": False}, "allOf": [{"required": ["b"]}]}, {"b": 1}, {"a": 1, "b": 1}),
    ],
)
@pytest.mark.parametrize("as_tool", [False, True])
def test_the_check_knows_the_keywords_of_its_schema(schema, good, bad, as_tool):
    tools = {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}
    names = defined_by(write([ask(1, stream=False, params=tools if as_tool else as_json(schema))], wrong("schema")))

    def flaw(value):
        call = {"function": {"name": "f", "arguments": json.dumps(value)}}
        message = {"tool_calls": [call]} if as_tool else {"content": json.dumps(value)}
        return names["flaw"](names["REQUESTS"][0], json.dumps({"choices": [{"message": message}]}))

    assert flaw(good) is None
    assert "breaks its schema" in flaw(bad)


@pytest.mark.parametrize(("message", "waits_it_out"), [(SILENCES["timeout"], False), (f"{OVERDUE} within 30m", True)])
def test_only_an_answer_that_ran_out_of_time_is_given_the_whole_timeout(message, waits_it_out):
    script = write([ask(1)], Failure(outcome="timeout", message=message, server_after="recovered"))
    assert ("1800" in script, "1800" in Path("found/repro.sh").read_text()) == (waits_it_out, waits_it_out)
