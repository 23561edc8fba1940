"""`loadgen ramp`: the search, on a real server."""

from collections import deque

from loadgen.errors import Inconclusive
from loadgen.experiments.boundary import Result, doubling, find_boundary
from loadgen.experiments.plan import Plan, Workload
from loadgen.experiments.rig import Rig
from loadgen.model import Trial
from loadgen.results.fold import Tally
from loadgen.results.judge import failure_is_certain, judge
from loadgen.units import plural, show_duration


async def ramp(rig: Rig, plan: Plan, workload: Workload) -> str:
    settings = rig.settings
    levels = settings.levels or doubling(settings.max_concurrency)
    if settings.given("max_concurrency"):
        levels = [level for level in levels if level <= settings.max_concurrency] or [settings.max_concurrency]
    conclusion = await find_boundary(_Bench(rig, plan, workload), levels, settings.resolution)
    rig.log("findings", values={"depends_on": conclusion.depends_on})
    return conclusion.stop_reason


class _Bench:
    def __init__(self, rig: Rig, plan: Plan, workload: Workload) -> None:
        self._rig, self._plan, self._workload = rig, plan, workload
        # A resumed ramp takes the same path again, with the results that it already has.
        trials = (rig.fold.trials[number] for number in sorted(rig.fold.trials))
        self._done = deque(t for t in trials if judge(t, rig.fold.rules).verdict in ("passed", "failed"))
        self._last: Tally | None = None

    async def level(self, phase: str, level: int, at_least: int = 0, fresh: bool = False) -> Result:
        rig, rules = self._rig, self._rig.fold.rules
        tally = self._done.popleft() if self._done else await self._run(phase, level, at_least, fresh)
        judgement, end, self._last = judge(tally, rules), tally.end or {}, tally
        if judgement.verdict not in ("passed", "failed"):
            raise Inconclusive(judgement.message, judgement.hint, judgement.reason)
        wear = end.get("wear") or (tally.stats.requests, tally.stats.input_tokens)
        sent = end.get("sent", tally.stats.requests)
        if judgement.reason == "slo":  # the whole trial decided it, so its length says nothing about luck
            sent = 0
        if rig.fold.rules.max_error_rate:
            sent //= 4
        return Result(level, judgement.verdict == "failed", sent, (wear[0], wear[1]), tally.plan["fresh"])

    async def _run(self, phase: str, level: int, at_least: int, fresh: bool) -> Tally:
        rig, settings = self._rig, self._rig.settings
        if not await rig.recover(fresh):
            raise rig.not_recovered()
        trial = Trial(phase=phase, concurrency=level, whole_conversations=True)
        if settings.level_duration and phase != "hold":
            trial.duration = settings.level_duration
        elif settings.rounds == 1 and phase != "hold":  # one burst, never a closed loop
            trial.requests = level
        else:
            trial.requests = max(settings.rounds * level, at_least)
        position = self._plan.next_position(rig.fold)
        return await rig.trial(trial, self._workload, lambda t, _: failure_is_certain(t, rig.fold.rules), position)

    def expect(self, trials: int, restarts: int) -> None:
        rig = self._rig
        if self._done or not self._last or not (rig.state == "recovered" or rig.may_restart):
            return
        restarts = 0 if not rig.may_restart else 2 if rig.state == "recovered" else restarts
        longest = max(tally.seconds for tally in rig.fold.trials.values())
        seconds = trials * longest + restarts * rig.restart_s
        unknown = " plus the restarts" if restarts and not rig.restart_s else ""
        rig.progress.note(
            f"Narrowing it down: about {plural(trials, 'more trial')} and {plural(restarts, 'restart')}, "
            f"roughly {show_duration(max(1, round(seconds)))}{unknown}."
        )
