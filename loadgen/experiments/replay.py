"""`loadgen replay` of an incident or a run: the same requests again, on their own timing."""

from loadgen.errors import Inconclusive, UsageError
from loadgen.experiments.preflight import rejoin
from loadgen.experiments.recording import Recording, Retimed
from loadgen.experiments.rig import Rig
from loadgen.experiments.run import Hopeless, load_of
from loadgen.experiments.sameness import Failure, failure_of
from loadgen.model import Record, Source, Trial
from loadgen.results.failure import trial_failure
from loadgen.results.fold import Tally
from loadgen.results.judge import judge

_ERRORS_COMPARED = 200


async def join(rig: Rig, recording: Recording, mend: bool) -> Retimed:
    """Find the server, and give the recording's requests as it should get them."""
    window = (await rejoin(rig, recording.dialect, recording.calibration, mend)).window
    if window and window < min(recording.longest, recording.calibration.window):
        raise UsageError(
            f"A request of {recording.longest:,} tokens cannot fit this server's context window of {window:,}.",
            "Start the server with the window that the original had.",
        )
    if recording.incident and recording.incident.holds_user_prompts:
        rig.warn("This incident holds a user's own prompts.")
    gap = rig.settings.max_gap
    rename = recording.dialect.model, rig.job.dialect.model
    return Retimed(recording.source, rig.settings.speed, 60.0 if gap is None else gap, rename)


async def attempt(rig: Rig, trial: Trial, source: Source, fresh: bool = False) -> Failure | None:
    """Send the requests once, to a server that answers. None if it did not fail."""
    if not await rig.recover(fresh):
        raise rig.not_recovered()
    rules, hopeless, errors = rig.fold.rules, Hopeless(rig.fold.rules), list[Record]()

    def watch(tally: Tally, record: Record) -> bool:
        if rules.counts(record) and len(errors) < _ERRORS_COMPARED:
            errors.append(record)
        return hopeless(tally, record)

    tally = await rig.trial(trial, source, watch)
    judgement = judge(tally, rules)
    if judgement.verdict == "failed":
        return failure_of(trial_failure(rig.fold, tally, judgement, []), records=errors)
    if judgement.verdict != "passed":
        raise Inconclusive(judgement.message, judgement.hint, judgement.reason)
    return None


async def replay(rig: Rig, recording: Recording) -> str:
    source, wanted = await join(rig, recording, mend=False), recording.failure
    counts = {"attempts": 0, "reproduced": 0, "other_failures": 0}
    for _ in range(rig.settings.attempts):
        # A whole run is replayed for what history does to a server, so each attempt starts from none.
        seen = await attempt(rig, load_of(rig.settings, "replay"), source, fresh=not recording.incident)
        counts["attempts"] += 1
        if seen:
            counts["reproduced" if wanted and wanted.matches(seen) else "other_failures"] += 1
        rig.log("findings", values={"replay": dict(counts)})
    return "completed"
