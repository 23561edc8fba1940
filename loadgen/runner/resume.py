"""Continue a run that was killed, with its stored settings."""

from pathlib import Path

from loadgen.errors import StopReason
from loadgen.masking import Redactor
from loadgen.report.words import refusals
from loadgen.runner.command import Experiment
from loadgen.runner.loading import Routine, from_scratch, under_load
from loadgen.runner.session import Session
from loadgen.runner.workloads import asked_workload, knowing_bodies, masked_fields, require_keys, stored_workload
from loadgen.server.access import make_target
from loadgen.server.contact import IfBroken
from loadgen.server.preflight import rejoin
from loadgen.settings.options import Settings
from loadgen.settings.stored import INHERITABLE, from_stored, inheriting
from loadgen.store import journal
from loadgen.store.files import scrubbed
from loadgen.store.fold import Fold, load_fold
from loadgen.workload.workloads import CURL_COPY

MAY_CHANGE = {
    "workers",
    "batch_reads",
    "max_duration",
    "max_restarts",
    "max_total_tokens",
    "on_failure",
}  # no verdict rests on them


def resumed(command: str, asked: Settings, routine: Routine, endures: bool = False) -> Experiment:
    settings, fold = taken_up(command, asked)
    known = fold.run.endpoint
    if not known or not fold.trials:  # it was killed in preflight
        return from_scratch(settings, require_keys(asked_workload(settings)), routine, endures=endures)
    workload = stored_workload(settings, fold.run, fold.folder)
    if masked_fields(workload):
        return from_scratch(settings, require_keys(asked_workload(settings)), routine, IfBroken.RECOVER, endures)

    async def perform(session: Session) -> StopReason:
        job, _ = await rejoin(session.contact(IfBroken.RECOVER), session.job, known)
        return await under_load(session, job, workload, routine)

    return Experiment(knowing_bodies(settings, workload), perform)


def taken_up(command: str, asked: Settings) -> tuple[Settings, Fold]:
    """The settings to go on with, and the run so far."""
    fold = load_fold(Path(str(asked.resume)))
    _check_unfinished(command, fold)
    return _as_before(asked, fold), fold


def _check_unfinished(command: str, fold: Fold) -> None:
    if fold.run.command != command:
        raise refusals.other_command(fold.folder, fold.run.command, command)
    if journal.is_running(fold.folder):
        raise journal.taken(fold.folder)
    end = fold.end
    if end and not end.message and end.stop_reason != StopReason.INTERRUPTED:
        raise refusals.already_finished(fold.folder)


def _as_before(asked: Settings, fold: Fold) -> Settings:
    """A scheduler repeats the whole command line, so an option may be given again as long as it is the same."""
    before = from_stored(fold.run.given_options)
    settings = inheriting(asked, before)
    mask = Redactor(make_target(asked).secrets).in_value
    masked = asked.but(param=mask(asked.param))
    original = before.but(seed=fold.run.seed, param=mask(before.param))
    for name in to_compare(asked, fold.folder):
        if getattr(masked, name) != getattr(original, name):
            raise refusals.differs_on_resume(name)
    return settings


def to_compare(asked: Settings, folder: Path) -> list[str]:
    """The options that must be as they were stored. A curl line's body is compared here, with its copy."""
    names = (asked.model_fields_set & INHERITABLE) - MAY_CHANGE
    if not asked.pasted:
        return sorted(names)
    copy = folder / CURL_COPY
    if not copy.is_file() or copy.read_bytes() != scrubbed(asked.pasted.text.encode(), make_target(asked).secrets):
        raise refusals.differs_on_resume("curl")
    return sorted(names - {"body"})
