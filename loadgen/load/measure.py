"""An exchange that has ended, as a record."""

from itertools import pairwise
from time import monotonic
from typing import NamedTuple

from loadgen.checks.check import Answered
from loadgen.checks.table import find_flaw
from loadgen.load.sender import Sender
from loadgen.model.endpoint import Calibration
from loadgen.model.record import SILENT, Record
from loadgen.model.request import Request
from loadgen.protocols.faults import is_too_long
from loadgen.protocols.reader import Ending, Reader
from loadgen.text import clip

_ERROR_KEPT = 4000  # characters: a stack trace fits, and an echoed prompt does not fill the journal
_FINISH_KEPT = 100


class Course(NamedTuple):
    """How an exchange went on the wire. Times are on the monotonic clock."""

    intended: float | None
    start: float
    last_read: float
    sent: bool
    reused: bool
    resent: bool
    cut: Ending | None
    slow: bool  # it timed out on a server that kept working


def make_record(sender: Sender, reader: Reader, course: Course) -> Record:
    job = sender.job
    request = reader.request
    outcome, error = reader.outcome(course.cut, job.calibration.honours_length)
    end = monotonic() if course.cut and outcome != "ok" else course.last_read
    record = Record(
        trial=sender.trial,
        index=request.index,
        turn=request.turn,
        kind=request.kind,
        varied=request.varied,
        start_s=round(course.start - job.origin, 6),
        end_s=round(end - job.origin, 6),
        outcome=outcome,
        status=reader.status or None,
        stream=bool(request.stream),
        reused=course.reused,
        resent=course.resent,
        clipped=request.clipped,
        asked_input_tokens=request.input_tokens,
        asked_output_tokens=request.output_tokens,
    )
    if error:
        record.error = clip(sender.redact(error), _ERROR_KEPT)
        record.excuse = _excuse(reader, course, outcome, error, job.calibration)
    if course.intended is not None:
        record.intended_s = round(course.intended - job.origin, 6)
    _count(record, reader, sender)
    _time(record, reader, course, end)
    if job.dialect.decoupled:
        _time_tokens(record, reader, course.start)
    if job.check_content and outcome in ("ok", "truncated"):
        _check(record, reader, sender)
    return record


def token_gaps(record: Record, reader: Reader) -> list[float]:
    if record.outcome != "ok" or record.ttft_ms is None:
        return []
    return [(later - earlier) * 1000 for earlier, later in pairwise(reader.answer.stamps)]


def _count(record: Record, reader: Reader, sender: Sender) -> None:
    answer = reader.answer
    record.input_tokens = answer.input_tokens or reader.request.input_tokens
    record.output_tokens = reader.output_tokens()
    record.cached_tokens = answer.cached_tokens
    if answer.output_tokens:
        record.token_source = "server"
    if answer.finish:
        record.finish_reason = clip(sender.redact(answer.finish), _FINISH_KEPT)


def _time(record: Record, reader: Reader, course: Course, end: float) -> None:
    if course.sent:
        record.latency_ms = round((end - course.start) * 1000, 3)
    if record.outcome in SILENT:
        record.silent_s = round(end - (reader.answer.progress_at or course.start), 3)


def _time_tokens(record: Record, reader: Reader, start: float) -> None:
    """Only a stream shows when its tokens came."""
    answer = reader.answer
    if not (record.stream and reader.streamed and answer.stamps):
        return
    first = answer.stamps[0]
    record.ttft_ms = round((first - start) * 1000, 3)
    if answer.first_answer_at:
        record.first_answer_ms = round((answer.first_answer_at - start) * 1000, 3)
    tokens = record.output_tokens or 0
    if len(answer.stamps) > 1 and tokens > 1:
        record.tpot_ms = round((answer.stamps[-1] - first) * 1000 / (tokens - 1), 4)


def _check(record: Record, reader: Reader, sender: Sender) -> None:
    answered = Answered(reader.request, reader.text(), reader.answer.finish, sender.job.seed)
    flaw = find_flaw(answered, complete=record.outcome == "ok")
    if not flaw:
        return
    evidence = sender.redact(flaw.evidence)
    if flaw.check.outcome:
        record.outcome = flaw.check.outcome
        record.error = evidence
    else:
        record.warning = f"{flaw.check.name}: {evidence}"


def _excuse(reader: Reader, course: Course, outcome: str, error: str, calibration: Calibration) -> str | None:
    if outcome == "timeout":
        return "slow" if course.slow else None
    if reader.hit_quota():
        return "quota"
    if outcome == "rejected" and _was_underestimated(reader.request, error, calibration):
        return "too_long"
    return None


def _was_underestimated(request: Request, error: str, calibration: Calibration) -> bool:
    """The length of a user's own text is a guess.

    An error that cites some other limit than the window is not excused: the mixed-batch bug looks like that.
    """
    if not (request.own_text and is_too_long(error)):
        return False
    if not calibration.window_known:
        return True
    most = len(request.body or b"") + request.answer_tokens  # no token is shorter than a byte
    return str(calibration.window) in error and most > calibration.window
