"""From a command's options to the experiment that it runs. Input is checked here, before anything starts."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from loadgen.errors import UsageError
from loadgen.experiments import ramp, replay, run, soak
from loadgen.experiments.plan import Plan, Workload, make_plan, stored_plan
from loadgen.experiments.preflight import choose_api, preflight, rejoin, stored_learning
from loadgen.experiments.recording import Recording, is_recording, read_recording
from loadgen.experiments.rig import Rig
from loadgen.experiments.session import Experiment
from loadgen.experiments.shrink.command import read_failure, shrink
from loadgen.load.links import check_ray
from loadgen.model import Json
from loadgen.results import journal
from loadgen.results.fold import load_fold
from loadgen.settings import Requests, Settings, as_flag, make_settings, stored_options

Load = Callable[[Rig, Plan, Workload], Awaitable[str]]
_LOADS: dict[str, Load] = {"ramp": ramp.ramp, "run": run.run, "soak": soak.soak}
_MAY_CHANGE = ("workers", "max_duration", "max_restarts", "max_total_tokens", "on_failure")
_UNFINISHED = ("interrupted", "disk_full", "server_not_recovered", "restart_failed", "unreachable", "never_ready")


def prepare(command: str, url: str, options: Json, source: object = None) -> tuple[Settings, Experiment]:
    options = {name: value for name, value in options.items() if value is not None}
    settings = make_settings(command, url, options, source)
    if settings.ray:
        check_ray(settings.ray)
    if settings.resume:
        return _resumed(settings, options)
    if command == "shrink":
        recording = read_failure(settings)
        return _inheriting(settings, options, recording), partial(shrink, recording=recording)
    if command == "replay":
        return _replay(settings, options)
    if command == "soak" and not (settings.duration or settings.requests):
        settings.duration = soak.DEFAULT_DURATION_S
    plan = make_plan(settings)
    choose_api(settings, plan.api)
    if command != "ramp":
        run.check_extent(plan)
    return settings, partial(_from_scratch, plan=plan, load=_LOADS[command])


async def _from_scratch(rig: Rig, plan: Plan, load: Load) -> str:
    return await _under_load(rig, plan, load, await preflight(rig, plan))


async def _under_load(rig: Rig, plan: Plan, load: Load, workload: Workload) -> str:
    settings = rig.settings
    if settings.ray or (settings.workers or 1) > 1:
        rig.progress.doing("starting the workers")
        await rig.crew.hire(settings.workers, settings.ray)
    try:
        return await load(rig, plan, workload)
    finally:
        if rig.crew.links:
            offsets = [round(offset, 6) for offset in rig.crew.offsets.values()]
            rig.log("workers", count=len(rig.crew.links), clock_offsets_s=offsets, round_trip_s=rig.crew.round_trip)
        if plan.data and plan.data[1].whole and not plan.once and rig.fold.position > plan.data[1].rows:
            rig.warn("The file ran out and was repeated, so a prefix cache may make the server look faster.")


def _replay(settings: Settings, options: Json) -> tuple[Settings, Experiment]:
    path = Path(settings.source or "").expanduser()
    if is_recording(path):
        if fixed := settings.given(*Requests.model_fields, "workers", "ray"):
            raise UsageError(f"{fixed[0]} is for traces. An incident or a run is sent exactly as it was.")
        recording = read_recording(path, settings)
        return _inheriting(settings, options, recording), partial(replay.replay, recording=recording)
    if settings.attempts > 1:
        raise UsageError("--attempts is for an incident or a run.", "Replay the trace once, then replay that run.")
    settings.max_gap = 60.0 if settings.max_gap is None else settings.max_gap
    plan = make_plan(settings, data=str(path))
    assert plan.data
    head, plan.once = plan.data[1], True
    if not head.timed:
        raise UsageError(f"{path} has no timestamps to follow.", f"Send it with: loadgen run URL --data {path} -c 8")
    if head.backwards > max(1, head.rows / 3):
        raise UsageError(f"The rows of {path} are not in time order.", "Sort them by timestamp, oldest first.")
    if head.backwards:
        plan.notices.append("Some rows are out of time order; each is sent right after the one before it.")
    return settings, partial(_from_scratch, plan=plan, load=partial(run.run, phase="replay"))


def _inheriting(settings: Settings, options: Json, recording: Recording) -> Settings:
    """A recording is judged as it was when it failed, unless the user says otherwise."""
    choose_api(settings, recording.dialect.api)
    try:
        settings = make_settings(settings.command, settings.url, recording.judging | options, settings.source)
    except UsageError as error:
        raise UsageError(f"{settings.source} is damaged: it stores {error.message}") from None
    settings.seed = recording.seed
    return settings


def _resumed(asked: Settings, options: Json) -> tuple[Settings, Experiment]:
    fold = load_fold(Path(asked.resume or "").expanduser())
    stored, folder = fold.run, fold.folder
    if stored["command"] != asked.command:
        raise UsageError(
            f"{folder} is a {stored['command']}, not a {asked.command}.", "Resume it with its own command."
        )
    if journal.is_running(folder):
        raise UsageError(f"Another loadgen is writing {folder}.", "Wait for it to end, or stop it first.")
    reason = (fold.end or {}).get("stop_reason", "interrupted")
    if not (reason in _UNFINISHED or (fold.end or {}).get("message")):
        raise UsageError(f"{folder} has already finished.", f"See it with: loadgen report {folder}")
    before = stored_options(stored)
    settings = make_settings(asked.command, asked.url, before | options)
    original = make_settings(asked.command, asked.url, before | {"seed": stored["seed"]})
    if asked.command == "soak":
        settings.duration = settings.duration or stored["settings"].get("duration")
        original.duration = stored["settings"].get("duration")
    for name in stored_options(stored | {"given": list(options)}).keys() - _MAY_CHANGE:
        if getattr(settings, name) != getattr(original, name):
            raise UsageError(f"{as_flag(name)} differs from the run that is being resumed.", "Leave it out.")
    if "calibration" not in stored or not fold.trials:  # it was killed in preflight
        return settings, partial(_from_scratch, plan=make_plan(settings), load=_LOADS[asked.command])
    plan, learned = stored_plan(settings, stored, folder), stored_learning(stored, folder)

    async def go_on(rig: Rig) -> str:
        await rejoin(rig, *learned, mend=True)
        workload = plan.workload(rig.job.seed, rig.job.calibration, tuple(stored.get("models") or ()))
        return await _under_load(rig, plan, _LOADS[asked.command], workload)

    return settings, go_on
