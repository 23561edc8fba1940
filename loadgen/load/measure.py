"""An exchange that has ended, as a record."""

from typing import NamedTuple

from loadgen.checks.check import Answered
from loadgen.checks.table import BY_NAME, convict, flaws_in
from loadgen.load.excuse import excuse_for
from loadgen.load.sender import Sender
from loadgen.load.timing import is_bunched, time_tokens
from loadgen.model.answers import Flaws
from loadgen.model.record import SILENT, Record
from loadgen.model.request import CANARY
from loadgen.protocols import bodies
from loadgen.protocols.headers import telling_headers
from loadgen.protocols.lengths import output_tokens
from loadgen.protocols.reader import Ending, Reader
from loadgen.text import clip, clip_middle

_ERROR_KEPT = 4000  # characters: a stack trace fits, and an echoed prompt does not fill the journal
_ERROR_END_KEPT = 500  # of those. After a long trace or prompt comes the cause.
_FINISH_KEPT = 100


class Course(NamedTuple):
    """How an exchange went on the wire. Times are on the monotonic clock."""

    intended: float | None
    start: float
    end: float
    sent: bool
    reused: bool
    resent: bool
    ending: Ending
    slow: bool  # it timed out on a server that kept working
    unbatched: int | None  # the chunks that came before any lay unread


def make_record(sender: Sender, reader: Reader, course: Course) -> Record:
    job = sender.job
    request = reader.request
    ending = course.ending
    outcome = ending.outcome
    record = Record(
        trial=sender.trial,
        index=request.index,
        turn=request.turn,
        kind=request.kind,
        varied=request.varied,
        start_s=round(course.start - job.origin, 6),
        end_s=round(course.end - job.origin, 6),
        outcome=outcome,
        status=reader.status or None,
        stream=bool(request.stream),
        reused=course.reused,
        resent=course.resent,
        clipped=request.clipped,
        asked_input_tokens=request.input_tokens,
        asked_output_tokens=request.output_tokens,
    )
    if ending.error:
        record.error = clip_middle(sender.redact.in_error(ending.error), _ERROR_KEPT, _ERROR_END_KEPT)
        record.check = ending.check
        record.excuse = excuse_for(reader, ending, course.slow, job.calibration)
        record.headers = telling_headers(reader.headers, sender.redact)
    if course.intended is not None:
        record.intended_s = round(course.intended - job.origin, 6)
    _count(record, reader, sender)
    _time(record, reader, course)
    if job.dialect.decoupled and record.stream and reader.streamed:  # only a stream shows when its tokens came
        time_tokens(record, reader.answer, course.start)
        record.bunched = outcome == "ok" and is_bunched(record, reader.answer, course.unbatched)
    return record


def _count(record: Record, reader: Reader, sender: Sender) -> None:
    answer = reader.answer
    record.input_tokens = answer.usage.input_tokens or reader.request.input_tokens
    record.output_tokens = output_tokens(answer)
    record.cached_tokens = answer.usage.cached_tokens
    calls = sum(len(choice.calls) for choice in answer.choices.values())
    if calls or reader.request.params.get("tools"):
        record.tool_calls = calls
    if answer.is_counted:
        record.token_source = "server"
    if answer.first.finish:
        record.finish_reason = clip(sender.redact(answer.first.finish), _FINISH_KEPT)


def _time(record: Record, reader: Reader, course: Course) -> None:
    if course.sent:
        record.latency_ms = round((course.end - course.start) * 1000, 3)
    if record.outcome in SILENT or record.outcome == "cancelled":
        record.silent_s = round(course.end - (reader.answer.progress_at or course.start), 3)


def check_answer(record: Record, reader: Reader, sender: Sender) -> Flaws:
    """Gives what is only a suspicion. An answer that was cut short has failed already, unless worse is certain."""
    if not sender.checks or record.outcome not in ("ok", "truncated"):
        return {}
    request = reader.request
    idle = sender.idle_answers.get(request.body) if request.kind == CANARY else None
    answered = Answered(request, bodies.wishes_of(request, sender.job.dialect), reader.answer, sender.job.seed, idle)
    flaws = flaws_in(answered, sender.checks, sender.redact)
    if record.check == "empty" and "empty" in flaws:  # short of a forced length, but it may be a habit
        record.outcome = "ok"
        record.error = record.check = record.headers = None
    for name, excerpt in flaws.items():
        if BY_NAME[name].certain:
            convict(record, BY_NAME[name], excerpt)
    return flaws if record.outcome == "ok" else {}
