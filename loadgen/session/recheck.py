"""Suspect under load, confirm alone. Healthy models loop, say nothing and write nonsense, so a check proves little."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from loadgen.checks.answers import Check
from loadgen.checks.drift import is_beyond_rounding
from loadgen.checks.history import (
    LONGEST_STREAK,
    RISK,
    SECOND_RISK,
    CheckHistory,
    KindHistory,
    decisive_streak,
    unlikely_streak,
)
from loadgen.checks.table import CHECKS, convict
from loadgen.load.engine import Engine
from loadgen.model.answers import GUILTY, Ended, Heard, IdleAnswer, LoadEvent, Ruling, Sent
from loadgen.model.endpoint import Job
from loadgen.model.events import Recheck
from loadgen.model.record import REFUSED, Record, title_of
from loadgen.model.request import CANARY, Request
from loadgen.model.trial import RERUN, Trial
from loadgen.protocols.bodies import encode, greedy
from loadgen.protocols.faults import is_internal
from loadgen.protocols.lengths import falls_short
from loadgen.report.reasons import EXAMINING
from loadgen.server.supervisor import Supervisor
from loadgen.session.session import Session
from loadgen.store.flight import Flight, Scene
from loadgen.workload.recorded import Script

# Suspect under load, confirm alone. Healthy models loop, say nothing and write nonsense, so a check proves little.


TRIED_ALONE = 8  # suspects of one load. Among so many, a fault shows beside a habit.
_FEWEST_RERUNS = 3
_MOST_RERUNS = 8
_EXPECTED_AGAIN = 5  # so many are expected of the reruns, which then show none less than once in a hundred
_FEWEST_FOR_GOOD = 4
_GROSS_CANARIES = 3  # with no logprobs, one or two may have flipped a tie in their first word


class Alone(NamedTuple):
    heard: Heard
    idle: IdleAnswer

    @property
    def ok(self) -> bool:
        return self.heard.record.outcome == "ok"


class Lab(Protocol):
    """All that an inquest sees of the server."""

    def greedy(self, request: Request, logprobs: bool = False) -> Request: ...

    async def alone(self, request: Request) -> Alone:
        """One that is not ok was refused. Any other error ends the inquest."""

    async def obeys_temperature(self) -> bool:
        """Whether a greedy request for free text gets the same answer twice."""

    async def together(self, requests: Sequence[Request], level: int) -> list[Heard]:
        """Those that got a complete answer."""


@dataclass(frozen=True)
class Charge:
    check: Check
    suspects: list[Heard]
    answers: int  # that the same load had in all
    overlap: list[Request]  # the first suspect, and what was in flight with it
    lead_up: list[Request]
    kind_history: KindHistory
    proven: bool = False  # this check has failed the server before
    owed: Sequence[Heard] = ()  # suspects that fell short of a length that the server forces
    companions: Sequence[Request] = ()  # others that the check can judge, where few requests are


@dataclass
class Outcome:
    ruling: Ruling
    witness: Heard | None = None  # the wrong answer that decided it
    habitual: list[Heard] = field(default_factory=list)  # suspects that were wrong alone too


async def hold_recheck(lab: Lab, charge: Charge) -> Outcome:
    return await _Inquest(lab, charge).hold()


class _Inquest:
    def __init__(self, lab: Lab, charge: Charge) -> None:
        self._lab = lab
        self._charge = charge
        self._check = charge.check
        self._greedy = charge.check.sampled
        self._level = max(1, *(suspect.record.in_flight for suspect in charge.suspects))
        self._alone: dict[bytes | None, Alone] = {}
        self._loaded: list[Heard] = []
        self._reruns = 0
        self._repeats_itself = True

    async def hold(self) -> Outcome:
        habitual = []
        for suspect in self._charge.suspects[:TRIED_ALONE]:
            if not self._is_fine(await self._send_steadily(suspect.request)):
                habitual.append(suspect)
        if len(habitual) == len(self._charge.suspects[:TRIED_ALONE]):
            lasting = await self._wrong_for_good()
            return Outcome("for_good", lasting) if lasting else Outcome("habit", habitual=habitual)
        witness = await self._wrong_again() or await self._wrong_too_often() or await self._still_owed(habitual)
        return Outcome("under_load" if witness else "not_repeated", witness, habitual)

    def _is_fine(self, alone: Alone) -> bool:
        return alone.ok and self._check.name not in alone.heard.flaws

    async def _send(self, request: Request) -> Alone:
        if request.body not in self._alone:
            self._alone[request.body] = await self._lab.alone(request)
        return self._alone[request.body]

    async def _send_steadily(self, request: Request) -> Alone:
        """Greedy, where sampling could explain the answer and the server takes that."""
        if self._greedy:
            alone = await self._send(self._lab.greedy(request))
            if alone.ok:
                return alone
            self._greedy = False
        return await self._send(request)

    async def _wrong_for_good(self) -> Heard | None:
        """Requests that were fine before are now wrong, more times in a row than any habit explains."""
        kind_history = self._charge.kind_history
        if not (kind_history.references and unlikely_streak(kind_history.wrong, kind_history.clean)):
            return None
        needed = decisive_streak(kind_history.wrong, kind_history.clean)
        for reference in islice(cycle(kind_history.references), max(needed, _FEWEST_FOR_GOOD)):
            alone = await self._lab.alone(reference)
            if self._check.name not in alone.heard.flaws:
                return None
        return alone.heard

    async def _wrong_again(self) -> Heard | None:
        """Which request suffers is luck, so any will do that is wrong under load and surely fine alone."""
        charge = self._charge
        enough = _EXPECTED_AGAIN * charge.answers / len(charge.suspects)
        for rerun in range(_MOST_RERUNS):
            if rerun >= max(_FEWEST_RERUNS, len(charge.companions)) and len(self._loaded) >= enough:
                break
            heard = await self._lab.together(self._load(rerun), self._level)
            self._loaded += heard
            self._reruns += 1
            for wrong in self._wrong_among(heard)[:TRIED_ALONE]:
                if await self._is_witness(wrong):
                    return wrong
        return None

    def _load(self, rerun: int) -> list[Request]:
        """The least first. Every third is as it was, since sampling may be what sets the fault off."""
        charge = self._charge
        requests = charge.lead_up + charge.overlap if rerun else charge.overlap
        # A fault often takes the request that fills the batch, so each companion gets a turn at that place.
        companions = list(islice(cycle(charge.companions), rerun, rerun + len(charge.companions)))
        requests = requests[: self._level - 1] + companions + requests[self._level - 1 :]
        if self._greedy and rerun % 3 != 2:
            return [self._lab.greedy(request) for request in requests]
        return requests

    def _wrong_among(self, heard: list[Heard]) -> list[Heard]:
        return [each for each in heard if self._check.name in each.flaws]

    async def _is_witness(self, wrong: Heard) -> bool:
        request = wrong.request
        first = await self._send(request)
        if not (self._repeats_itself and self._is_fine(first)):
            return False
        if self._check.sampled and not await self._is_beyond_luck(wrong, first):
            return False
        return await self._stays_fine(request)

    async def _is_beyond_luck(self, wrong: Heard, first: Alone) -> bool:
        """Neither sampling nor a flipped tie explains it."""
        request = wrong.request
        if self._lab.greedy(request).body != request.body:
            return False
        second = await self._with_logprobs(request)
        # A short answer can be the same twice by chance, so the server is tried on free text too.
        if second.heard.text != first.heard.text or not await self._lab.obeys_temperature():
            self._repeats_itself = False
            return False
        if not self._check.tied:
            return True
        if request.kind == CANARY and not second.idle.is_exact and self._drifted() < _GROSS_CANARIES:
            return False
        return is_beyond_rounding(second.idle, wrong.text)

    async def _stays_fine(self, request: Request) -> bool:
        """Before the first blame, it is sent alone until the rate under load would have shown there too."""
        wrong = len(self._wrong_among(self._loaded))
        times = 1 if self._charge.proven else unlikely_streak(len(self._loaded) - wrong, wrong) or LONGEST_STREAK
        if await self._is_ever_wrong(request, times):
            self._repeats_itself = False
        return self._repeats_itself

    async def _is_ever_wrong(self, request: Request, times: int) -> bool:
        for _ in range(times):
            if not self._is_fine(await self._lab.alone(request)):
                return True
        return False

    async def _still_owed(self, habitual: list[Heard]) -> Heard | None:
        """A forced length is a promise, so one breach is enough. Only a habit of sampling alone excuses it."""
        suspect = next((owed for owed in self._charge.owed if owed not in habitual), None)
        if not suspect:
            return None
        greedy_too = any(self._lab.greedy(heard.request) == heard.request for heard in self._wrong_among(self._loaded))
        if greedy_too or not await self._is_ever_wrong(suspect.request, LONGEST_STREAK):
            return suspect
        return None

    async def _with_logprobs(self, request: Request) -> Alone:
        if self._check.tied:
            alone = await self._lab.alone(self._lab.greedy(request, logprobs=True))
            if alone.ok:
                return alone
        return await self._lab.alone(request)

    def _drifted(self) -> int:
        return len({heard.request.body for heard in self._wrong_among(self._charge.suspects + self._loaded)})

    async def _wrong_too_often(self) -> Heard | None:
        """Where no one answer proves it: the idle server has a clean streak that the rate under load rules out."""
        if not await self._is_cleaner_alone(self._loaded, RISK):
            return None
        again: list[Heard] = []
        for rerun in range(self._reruns):
            again += await self._lab.together(self._load(rerun), self._level)
        # From the other end, so that other requests are sent alone.
        again.reverse()
        if not await self._is_cleaner_alone(again, SECOND_RISK):
            return None
        return self._wrong_among(again)[0]

    async def _is_cleaner_alone(self, loaded: list[Heard], risk: float) -> bool:
        wrong = self._wrong_among(loaded)
        if not wrong:
            return False
        alike = [heard for heard in loaded if heard.request.kind == wrong[0].request.kind]
        is_steady = self._greedy and self._repeats_itself  # then the same request again is no new evidence
        if is_steady:
            alike = list({heard.request.body: heard for heard in alike}.values())
        flawed = len(self._wrong_among(alike))
        needed = unlikely_streak(len(alike) - flawed, flawed, risk)
        if not needed or (is_steady and needed > len(alike)):
            return False
        for heard in islice(cycle(alike), needed):
            if not self._is_fine(await self._lab.alone(heard.request)):
                return False
        return True


# An inquest's requests, on the real server. They wear it like any others, but are no part of a trial's figures.


# Greedy decoding and logprobs are loadgen's own additions, and a server may turn them down.
_HARMLESS = ("ok", "cancelled", "rejected", "throttled")
# Random words leave a model many ways to go on, so a sampled answer of this length never comes twice.
_PROSE_WORDS = 16
_PROSE_TOKENS = 16


class Adjourned(Exception):
    """A request failed outright, which says more than any inquest."""

    def __init__(self, request: Request, record: Record) -> None:
        self.request = request
        self.record = record


class ServerLab:
    def __init__(self, supervisor: Supervisor, job: Job, spend: Callable[[Request], None]) -> None:
        self.sent = 0
        self._supervisor = supervisor
        self._job = job
        self._spend = spend
        self._flight = Flight()
        self._altered: set[bytes | None] = set()  # the bodies that have those additions

    def greedy(self, request: Request, logprobs: bool = False) -> Request:
        altered = greedy(request, self._job.dialect, logprobs)
        if altered.body != request.body:
            self._altered.add(altered.body)
        return altered

    async def alone(self, request: Request) -> Alone:
        self._count(request)
        solo = await self._supervisor.alone(self._job, lambda: request)
        record = solo.record
        # Some turn the additions down with a 500, before any token.
        at_once = record.outcome == "server_error" and not (record.output_tokens or is_internal(record.said))
        if record.outcome not in _HARMLESS and not (at_once and request.body in self._altered):
            raise Adjourned(request, record)
        return Alone(solo.heard, solo.idle)

    async def obeys_temperature(self) -> bool:
        """The first answer is left out, since the later ones may come from a cache and round another way."""
        check_history = self._supervisor.check_history
        if check_history.obeys_temperature is None:
            prose = self._supervisor.prober.of_words(self._job, _PROSE_WORDS)
            request = self.greedy(encode(replace(prose, output_tokens=_PROSE_TOKENS), self._job.dialect))
            _, second, third = [(await self.alone(request)).heard.text for _ in range(3)]
            check_history.obeys_temperature = second == third
        return check_history.obeys_temperature

    async def together(self, requests: Sequence[Request], level: int) -> list[Heard]:
        for request in requests:
            self._count(request)
        flight = self._flight = Flight(keeps_all=True)
        heard = []

        def take(event: LoadEvent) -> None:
            if isinstance(event, Sent):
                self._supervisor.count(event.request)
                flight.add(event)
            elif isinstance(event, Ended):
                heard.append(Heard(flight.end(event).request, event.record, event.flaws, event.text))
                if event.record.outcome not in _HARMLESS:
                    engine.stop()

        trial = Trial(phase=RERUN, concurrency=max(1, min(level, len(requests))), requests=len(requests))
        script = Script(tuple(replace(request, at=0.0, ceiling=None) for request in requests))
        engine = Engine(self._job, self._supervisor.http, script, trial, take)
        await engine.run()
        for each in heard:
            if each.record.outcome not in _HARMLESS:
                raise Adjourned(each.request, each.record)
            if each.record.outcome in REFUSED:
                self._supervisor.on_failed(each)
        return [each for each in heard if each.record.outcome == "ok"]

    def scene_of(self, record: Record) -> Scene | None:
        """If it was of the last load."""
        if any(seen.record is record for seen in self._flight.ended()):
            return self._flight.around(record)
        return None

    def _count(self, request: Request) -> None:
        self.sent += 1
        self._spend(request)


# Examines the suspect answers of a load: it draws up each charge, holds the inquest, and carries out the ruling.


@dataclass
class SuspectAnswers:
    """The answers that one check suspects."""

    scene: Scene  # round the first
    suspects: list[Heard] = field(default_factory=list)

    @property
    def kinds(self) -> list[str]:
        return sorted({suspect.request.kind for suspect in self.suspects})


class Rechecker:
    def __init__(self, session: Session, job: Job, trial: Trial, spend: Callable[[Request], None]) -> None:
        self._session = session
        self._job = job
        self._trial = trial
        self._spend = spend
        self._check_history = session.supervisor.check_history

    async def examine(self, by_check: dict[str, SuspectAnswers], answered: int, paused: bool) -> Check | None:
        """One inquest for each check, until one fails the server. Gives that check, or raises `Adjourned`."""
        self._session.progress.doing(EXAMINING)
        for check in CHECKS:
            if accused := by_check.get(check.name):
                lab = ServerLab(self._session.supervisor, self._job, self._spend)
                outcome = await hold_recheck(lab, self._charge(check, accused, answered))
                self._log(check, accused, outcome, lab.sent)
                if outcome.ruling in GUILTY:
                    self._convict(check, accused, outcome, lab)
                    return check
                if paused or outcome.ruling != "habit":
                    for kind in accused.kinds:
                        self._check_history.kind_history(check.name, kind).fruitless += 1
        return None

    def _charge(self, check: Check, accused: SuspectAnswers, answered: int) -> Charge:
        witnesses = accused.scene.witnesses
        kind_history = self._check_history.for_recheck(check.name, accused.suspects[0].request.kind)
        canaries = [canary.request for canary in self._job.canaries if check.judges_canaries]
        if canaries:
            kind_history = dataclasses.replace(kind_history, references=self._telling(accused) or canaries)
        return Charge(
            check=check,
            suspects=accused.suspects,
            answers=answered,
            overlap=[seen.request for seen, role in witnesses if role != "lead_up"],
            lead_up=[seen.request for seen, role in witnesses if role == "lead_up"],
            proven=check.name in self._check_history.proven,
            owed=list(filter(self._is_owed, accused.suspects[:TRIED_ALONE])),
            companions=canaries,
            kind_history=kind_history,
        )

    def _telling(self, accused: SuspectAnswers) -> list[Request]:
        """The suspect canaries whose logprobs are known. Any of those shows by itself that the server has changed."""
        bodies = {suspect.request.body for suspect in accused.suspects[:TRIED_ALONE]}
        return [canary.request for canary in self._job.canaries if canary.idle.known and canary.request.body in bodies]

    def _is_owed(self, suspect: Heard) -> bool:
        """It has no tokens, though the server forces lengths."""
        calibration = self._job.calibration
        request, record, *_ = suspect
        forced = request.forced and calibration.honours_length and not calibration.may_stop_early
        return forced and not record.output_tokens and falls_short(0, request.answer_tokens, record.counted_by_server)

    def _log(self, check: Check, accused: SuspectAnswers, outcome: Outcome, requests: int) -> None:
        event = Recheck(
            trial=self._trial.number,
            check=title_of(check.name),
            kinds=accused.kinds,
            ruling=outcome.ruling,
            requests=requests,
        )
        self._session.recorder.log(event)

    def _convict(self, check: Check, accused: SuspectAnswers, outcome: Outcome, lab: ServerLab) -> None:
        name = check.name
        habitual = {id(heard) for heard in outcome.habitual}
        guilty = [suspect for suspect in accused.suspects if id(suspect) not in habitual]
        for suspect in guilty:
            convict(suspect.record, check, suspect.flaws[name])
        self._check_history.prove(name, Counter(suspect.request.kind for suspect in guilty))
        witness = outcome.witness
        assert witness
        if outcome.ruling == "for_good":
            self._session.supervisor.distrust(witness.request, name)
        # The rerun is greedy and has shown the fault, so it makes the better incident.
        rerun = lab.scene_of(witness.record)
        convict(witness.record, check, witness.flaws[name])
        record = witness.record if rerun else guilty[0].record
        if self._trial.phase.captured:
            level = self._trial.concurrency
            self._session.capture.of_scene(self._job, self._trial.number, rerun or accused.scene, record, level)


# Holds back the records of suspect answers, since a line of the journal cannot be changed once it is written.


_MOST_HELD = 2000  # a kill would lose them
_LONGEST_HOLD_S = 5.0  # a long load pauses then, while a passing fault may still be there


class PendingRecords:
    """For one trial."""

    def __init__(self, session: Session, job: Job, trial: Trial) -> None:
        self._session = session
        self._job = job
        self._trial = trial
        self._check_history: CheckHistory = session.supervisor.check_history
        self._held: list[tuple[Heard, Ended]] = []
        self._accused: dict[str, SuspectAnswers] = {}  # by check
        self._answers = 0
        self._guilty: list[Check] = []  # whose later suspects need no inquest

    @property
    def has_suspects(self) -> bool:
        return bool(self._held)

    def is_overdue(self, now_s: float) -> bool:
        """A level or a recording is not paused: it has an end in sight, and a pause would change it."""
        if not self._held or self._trial.stop_at_failure or self._trial.phase.recorded:
            return False
        return len(self._held) >= _MOST_HELD or now_s - self._held[0][0].record.end_s > _LONGEST_HOLD_S

    def holds(self, request: Request, ended: Ended) -> bool:
        """Otherwise its record is final."""
        if ended.record.outcome != "ok":
            return False
        self._answers += 1
        heard = Heard(request, ended.record, ended.flaws, ended.text)
        for check in self._guilty:
            if check.name in heard.flaws:
                convict(heard.record, check, heard.flaws[check.name])
                return False
        suspected = self._check_history.note(request, ended.flaws)
        if not suspected or len(self._held) >= _MOST_HELD:
            self._check_history.clear(heard)
            return False
        self._hold(heard, ended, suspected)
        return True

    def _hold(self, heard: Heard, ended: Ended, checks: list[str]) -> None:
        for check in checks:
            if check not in self._accused:
                self._accused[check] = SuspectAnswers(self._session.recorder.flight.around(heard.record))
        groups = [self._accused[check].suspects for check in checks]
        # It will not be sent again, and may be large. A canary is small, and an inquest tells them apart by body.
        if heard.request.kind != CANARY and all(len(suspects) >= TRIED_ALONE for suspects in groups):
            heard = heard._replace(request=replace(heard.request, body=None))
        self._held.append((heard, ended))
        for suspects in groups:
            suspects.append(heard)

    async def examine(self, spend: Callable[[Request], None], paused: bool) -> None:
        examiner = Rechecker(self._session, self._job, self._trial, spend)
        try:
            if check := await examiner.examine(self._accused, self._answers, paused):
                self._guilty.append(check)
        except Adjourned as error:
            self._adjourn(error)

    def release(self) -> list[Ended]:
        """The records that were held, as they now stand."""
        held = self._held
        self._held = []
        self._accused = {}
        for heard, _ in held:
            if heard.record.outcome == "ok":
                self._check_history.clear(heard)
        return [ended for _, ended in held]

    def _adjourn(self, error: Adjourned) -> None:
        record = replace(error.record, trial=self._trial.number)
        ended = Ended(record, [], error.request)
        self._session.recorder.flight.end(ended)
        self._held.append((Heard(error.request, record, {}, ""), ended))
