"""Suspect under load, confirm alone. Healthy models loop, say nothing and write nonsense, so a check proves little."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NamedTuple, Protocol

from loadgen.checks.check import Check
from loadgen.checks.departure import is_beyond_rounding
from loadgen.checks.docket import LONGEST_STREAK, RISK, SECOND_RISK, Dossier, decisive_streak, unlikely_streak
from loadgen.model.answers import Heard, IdleAnswer, Ruling
from loadgen.model.request import CANARY, Request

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
    dossier: Dossier
    proven: bool = False  # this check has failed the server before
    owed: Sequence[Heard] = ()  # suspects that fell short of a length that the server forces
    companions: Sequence[Request] = ()  # others that the check can judge, where few requests are


@dataclass
class Outcome:
    ruling: Ruling
    witness: Heard | None = None  # the wrong answer that decided it
    habitual: list[Heard] = field(default_factory=list)  # suspects that were wrong alone too


async def hold_inquest(lab: Lab, charge: Charge) -> Outcome:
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
        dossier = self._charge.dossier
        if not (dossier.references and unlikely_streak(dossier.wrong, dossier.clean)):
            return None
        needed = decisive_streak(dossier.wrong, dossier.clean)
        for reference in islice(cycle(dossier.references), max(needed, _FEWEST_FOR_GOOD)):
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
