"""Every check."""

from loadgen.checks import drift
from loadgen.checks.answers import (
    Answered,
    Check,
    bad_logprobs,
    empty_answer,
    find_alike,
    find_broken,
    find_early_limit,
    find_loop,
    find_marks,
    find_salad,
    find_zero,
    foreign_text,
    missing_choices,
    schema_violation,
    text_after_stop,
    wrong_usage,
)
from loadgen.masking import Redactor
from loadgen.model.answers import Flaws
from loadgen.model.endpoint import Job
from loadgen.model.record import Record, title_of
from loadgen.protocols.table import protocol_named
from loadgen.text import one_line

_EXCERPT = 300  # characters

# Where several find something, the first names the failure. So a cause comes before what follows from it.
CHECKS = (
    Check("crosstalk", foreign_text, 'the answer holds another request\'s marker "{}"', certain=True, on_request=True),
    Check(
        "vectors/broken",
        find_broken,
        "a vector is missing, misshapen or not numbers",
        certain=True,
        reads=("vectors",),
    ),
    Check("vectors/zero", find_zero, "a vector is all zeros", sampled=False, reads=("vectors",)),
    Check("vectors/alike", find_alike, "different inputs got the same vector", sampled=False, reads=("vectors",)),
    Check("empty", empty_answer, "the answer has no text", outcome="empty", tied=True),
    Check("garbage/marks", find_marks, "the answer is one mark over and over", tied=True),
    Check("garbage/salad", find_salad, "the answer is a salad of scripts or broken characters", tied=True),
    Check("garbage/loop", find_loop, "the answer is one word over and over", tied=True),
    Check("choices", missing_choices, "the answer has fewer choices than were asked for", "truncated", sampled=False),
    Check("schema", schema_violation, "the answer breaks its schema"),
    Check("logprobs", bad_logprobs, "the answer lacks its logprobs, or has NaN among them", sampled=False),
    Check("stop", text_after_stop, "the answer runs past a stop string"),
    Check(
        "drift",
        drift.find,
        "a canary's answer is not what the idle server gave",
        tied=True,
        on_request=True,
        reads=("text", "vectors"),
        judges_canaries=True,
    ),
    Check("usage/limit", find_early_limit, "the answer claims its limit far below it", unless_forced=True),
    Check("usage", wrong_usage, "the answer's token counts are wrong", reads=("text", "vectors")),
)
BY_NAME = {check.name: check for check in CHECKS}


def checks_for(job: Job) -> tuple[Check, ...]:
    content = protocol_named(job.dialect.api).answers_with
    is_forced = job.calibration.honours_length
    able = (check for check in CHECKS if content in check.reads and not (check.unless_forced and is_forced))
    return tuple(check for check in able if job.checks and (job.check_content or not check.on_request))


def flaws_in(answered: Answered, checks: tuple[Check, ...], redact: Redactor) -> Flaws:
    flaws = {}
    for check in checks:
        if (seen := check.find(answered)) is not None:
            flaws[check.name] = one_line(redact(seen), _EXCERPT)
    return flaws


def convict(record: Record, check: Check, excerpt: str) -> None:
    record.outcome = check.outcome
    record.error = check.error.format(excerpt)
    record.check = title_of(check.name)
    record.excerpt = excerpt
