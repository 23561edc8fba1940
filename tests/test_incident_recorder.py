"""Which failures become incidents, and what those hold."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from loadgen.masking import Private
from loadgen.model.answers import Ended, Sent
from loadgen.model.endpoint import Dialect, Endpoint, Job, Target
from loadgen.model.events import Scrape, TrialStart
from loadgen.model.failure import Aftermath, Failure, WrongAnswer
from loadgen.model.request import Request
from loadgen.session.incidents import CAP, IncidentRecorder
from loadgen.store import flight
from loadgen.store.incidents import read_incident
from tests.journals import feed, new_recorder, record

JOB = Job(target=Target(base="http://s", secrets=["sk-0123456789"]), endpoint=Endpoint(dialect=Dialect(api="chat")))


class Stage:
    """A trial on a clock that the test moves."""

    def __init__(self, cleanup):
        self.recorder = new_recorder(cleanup, slo=["ttft.p99<1s"], out="x")
        self.recorder.now = lambda: self.now_s
        self.capture = IncidentRecorder(self.recorder, lambda: ["the log"])
        cleanup.callback(self.capture.close)
        self.now_s = 0.0
        self.trial = 0
        self.starts = []
        self.begin()

    def begin(self):
        self.trial += 1
        self.recorder.begin_trial(TrialStart(trial=self.trial, phase="run", first_index=0))
        self.capture.begin_trial()

    def send(self, text="a"):
        self.now_s += 0.01
        request = Request(index=len(self.starts), body=f'{{"prompt": "{text} {len(self.starts)}"}}'.encode())
        self.starts.append(self.now_s)
        self.recorder.take(Sent(request, self.now_s), self.trial)
        return request.index

    def end(self, index, error=None, after_s=0.01):
        self.now_s += after_s
        times = {"start_s": self.starts[index], "end_s": self.now_s}
        ended = record("server_error" if error else "ok", trial=self.trial, index=index, error=error, **times)
        feed(self.recorder, Ended(ended, []))
        if error:
            self.capture.on_failure(JOB, ended, 4)

    def fail(self, error, after_s=5):
        self.end(self.send(), error, after_s)

    def confirm_wrong(self, prompt, answer, idle_answer, job=JOB):
        wrong = record("corrupted", trial=self.trial, index=self.send(prompt), check="garbage")
        feed(self.recorder, Ended(wrong, [], text=answer))
        self.capture.of_snapshot(job, self.trial, self.recorder.flight.around(wrong), wrong, 4, idle_answer)
        return self.stored()[0].wrong_answer

    def signatures(self):
        return [incident.signature for incident in self.recorder.state.incidents]

    def stored(self):
        assert self.capture.close() is None
        return read_incident(Path("incidents/001"))


@pytest.fixture
def stage(cleanup):
    return Stage(cleanup)


def test_it_holds_what_overlapped_and_a_lead_up_and_is_completed_by_the_probe(stage):
    for _ in range(flight.LEAD_UP + 10):
        stage.end(stage.send())
    long, failing, short = stage.send(), stage.send("sk-0123456789"), stage.send()
    stage.end(short)
    stage.end(failing, "boom")
    stage.end(stage.send())
    stage.end(long)
    stage.capture.end_trial(JOB, 1, Aftermath(state="down", message="refused", log_tail=["FATAL: x"]), None, 4)
    incident, requests = stage.stored()
    roles = [(request.role, request.outcome) for request in incident.requests]
    assert roles == [("lead_up", "ok")] * 64 + [("overlap", "ok"), ("failed", "server_error"), ("overlap", "ok")]
    assert requests[-2].body == b'{"prompt": "[redacted] 75"}'
    assert (incident.failure.server_after, incident.failure.server_said) == ("down", "FATAL: x")
    assert (incident.signatures, incident.concurrency, incident.complete) == (["boom", "refused"], 4, True)
    assert incident.judging == {"slo": ["ttft.p99<1s"]}
    assert Path("incidents/001/server.log").read_text() == "FATAL: x\n"


def test_a_wrong_answer_is_kept_with_its_prompt_and_the_right_answer(stage):
    assert stage.confirm_wrong("Say hi", "!!!!", "Hi.") == WrongAnswer(
        prompt="Say hi 0", answer="!!!!", idle_answer="Hi."
    )


def test_secrets_and_private_prompts_are_masked_in_both_answers(stage):
    private = "the patient has a rare illness"
    job = replace(JOB, target=replace(JOB.target, secrets=["sk-0123456789", Private(private)]))
    said = f"sk-0123456789 says that {private}"
    stage.confirm_wrong("sk-0123456789 \\ud800", said, said + ".", job)
    stored = Path("incidents/001/incident.json").read_text()
    assert ("sk-0123" in stored, "patient" in stored, stored.count("[redacted] says that [prompt]")) == (
        False,
        False,
        2,
    )


def test_a_long_answer_keeps_its_start_and_its_end(stage):
    answer = stage.confirm_wrong("a", "start" + " word" * 50_000 + " end", None).answer
    assert (answer[:5], answer[-3:], len(answer) < 10_000) == ("start", "end", True)


def test_errors_of_one_moment_are_one_incident(stage):
    stage.fail("first")
    stage.fail("second", after_s=0.5)
    stage.fail("second")
    assert (stage.signatures(), stage.stored()[0].signatures) == (["first"], ["first", "second"])


def test_a_known_error_gets_another_incident_only_in_another_trial(stage):
    for error in ("oom 1", "oom 2", "other"):
        stage.fail(error)
    stage.begin()
    stage.fail("oom 3")
    assert stage.signatures() == ["oom #", "other", "oom #"]


def test_repeats_leave_room_for_new_errors_up_to_the_cap(stage):
    for _ in range(15):
        stage.begin()
        stage.fail("same")
    new = [f"kind {'x' * n}" for n in range(1, 16)]
    for error in new:
        stage.fail(error)
    assert stage.signatures() == ["same"] * 10 + new[: CAP - 10]


def test_a_failure_that_no_request_showed_blames_none_and_is_kept_once(stage):
    stage.end(stage.send())
    for _ in range(2):  # as two stretches of one soak
        stage.capture.begin_trial()
        stage.capture.end_trial(JOB, 1, Aftermath(state="hung"), Failure(outcome="timeout", message="no answer"), 4)
    assert (stage.signatures(), [request.role for request in stage.stored()[0].requests]) == (
        ["no answer"],
        ["overlap"],
    )


def test_a_trial_that_passed_leaves_nothing(stage):
    stage.end(stage.send())
    stage.capture.end_trial(JOB, 1, Aftermath(state="recovered"), None, 4)
    assert (stage.capture.close(), Path("incidents").exists()) == (None, False)


def test_the_metrics_are_the_last_before_the_failure(stage):
    for at_s, running in ((1, 1), (4, 2), (9, 3)):
        stage.capture.note_metrics(Scrape(t=at_s, values={"running": running}))
    stage.fail("boom")
    assert stage.stored()[0].failure.metrics == {"running": 2}


def test_it_says_when_overlapping_requests_were_forgotten(stage, monkeypatch):
    monkeypatch.setattr(flight, "KEPT_REQUESTS", 3)
    hung = stage.send()
    for _ in range(6):
        stage.end(stage.send())
    stage.end(hung, "late")
    assert not stage.stored()[0].complete


def test_a_write_that_fails_is_reported_at_the_close(stage):
    Path("incidents").write_text("in the way")
    stage.fail("boom")
    assert isinstance(stage.capture.close(), OSError)
