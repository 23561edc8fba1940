"""Holds back the records of suspect answers, since a line of the journal cannot be changed once it is written."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from loadgen.checks.check import title_of
from loadgen.checks.docket import Docket
from loadgen.checks.table import BY_NAME, CHECKS, convict
from loadgen.model.answers import GUILTY, Heard
from loadgen.model.events import Inquest
from loadgen.model.job import Job
from loadgen.model.request import CANARY, Request
from loadgen.model.traffic import Ended
from loadgen.model.trial import Trial
from loadgen.protocols.lengths import falls_short
from loadgen.report.words import answers
from loadgen.runner.lab import Adjourned, ServerLab
from loadgen.runner.session import Session
from loadgen.search.inquest import TRIED_ALONE, Charge, Outcome, hold_inquest
from loadgen.store.flight import Scene

_MOST_HELD = 2000  # a kill would lose them
_LONGEST_HOLD_S = 5.0  # a long load pauses then, while a passing fault may still be there


@dataclass
class _Case:
    scene: Scene
    suspects: list[Heard] = field(default_factory=list)


class Remand:
    """For one trial."""

    def __init__(self, session: Session, job: Job, trial: Trial) -> None:
        self._session = session
        self._job = job
        self._trial = trial
        self._docket: Docket = session.supervisor.docket
        self._held: list[tuple[Heard, Ended]] = []
        self._cases: dict[str, _Case] = {}
        self._answers = 0
        self._guilty: list[str] = []  # checks whose later suspects need no inquest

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
            if check in heard.flaws:
                convict(heard.record, BY_NAME[check], heard.flaws[check])
                return False
        suspected = self._docket.note(request, ended.flaws)
        if not suspected or len(self._held) >= _MOST_HELD:
            self._docket.clear(heard)
            return False
        self._hold(heard, ended, suspected)
        return True

    def _hold(self, heard: Heard, ended: Ended, checks: list[str]) -> None:
        for check in checks:
            if check not in self._cases:
                self._cases[check] = _Case(self._session.recorder.flight.around(heard.record))
        cases = [self._cases[check] for check in checks]
        if heard.request.kind != CANARY and all(len(case.suspects) >= TRIED_ALONE for case in cases):
            heard = heard._replace(request=replace(heard.request, body=None))  # it will not be sent, and may be large
        self._held.append((heard, ended))
        for case in cases:
            case.suspects.append(heard)

    async def examine(self, spend: Callable[[Request], None], paused: bool) -> None:
        """One inquest for each check, until one fails the server."""
        self._session.progress.doing(answers.EXAMINING)
        for check in CHECKS:
            if case := self._cases.get(check.name):
                lab = ServerLab(self._session.supervisor, self._job, spend)
                try:
                    outcome = await hold_inquest(lab, self._charge(check.name, case))
                except Adjourned as error:
                    return self._adjourn(error)
                self._log(check.name, case, outcome, lab.sent)
                if outcome.ruling in GUILTY:
                    return self._convict(check.name, case, outcome, lab)
                if paused or outcome.ruling != "habit":
                    for kind in {suspect.request.kind for suspect in case.suspects}:
                        self._docket.dossier(check.name, kind).fruitless += 1

    def release(self) -> list[Ended]:
        """The records that were held, as they now stand."""
        held = self._held
        self._held = []
        self._cases = {}
        for heard, _ in held:
            if heard.record.outcome == "ok":
                self._docket.clear(heard)
        return [ended for _, ended in held]

    def _charge(self, check: str, case: _Case) -> Charge:
        witnesses = case.scene.witnesses
        kind = case.suspects[0].request.kind
        dossier = self._docket.for_inquest(check, kind)
        # Only for drift is every canary known to have been fine. One may well loop, even on the idle server.
        canaries = [canary.request for canary in self._job.canaries if check == "drift"]
        if canaries:
            dossier = dataclasses.replace(dossier, references=self._telling(case) or canaries)
        return Charge(
            check=BY_NAME[check],
            suspects=case.suspects,
            answers=self._answers,
            overlap=[seen.request for seen, role in witnesses if role != "lead_up"],
            lead_up=[seen.request for seen, role in witnesses if role == "lead_up"],
            proven=check in self._docket.proven,
            owed=list(filter(self._is_owed, case.suspects[:TRIED_ALONE])),
            companions=canaries,
            dossier=dossier,
        )

    def _telling(self, case: _Case) -> list[Request]:
        """The suspect canaries whose logprobs are known. Any of those shows by itself that the server has changed."""
        bodies = {suspect.request.body for suspect in case.suspects[:TRIED_ALONE]}
        return [canary.request for canary in self._job.canaries if canary.idle.known and canary.request.body in bodies]

    def _is_owed(self, suspect: Heard) -> bool:
        """It has no tokens, though the server forces lengths."""
        calibration = self._job.calibration
        request, record, *_ = suspect
        forced = request.forced and calibration.honours_length and not calibration.may_stop_early
        return forced and not record.output_tokens and falls_short(0, request.answer_tokens, record.counted_by_server)

    def _log(self, check: str, case: _Case, outcome: Outcome, requests: int) -> None:
        kinds = sorted({suspect.request.kind for suspect in case.suspects})
        event = Inquest(
            trial=self._trial.number, check=title_of(check), kinds=kinds, ruling=outcome.ruling, requests=requests
        )
        self._session.recorder.log(event)

    def _convict(self, name: str, case: _Case, outcome: Outcome, lab: ServerLab) -> None:
        check = BY_NAME[name]
        habitual = {id(heard) for heard in outcome.habitual}
        guilty = [suspect for suspect in case.suspects if id(suspect) not in habitual]
        for suspect in guilty:
            convict(suspect.record, check, suspect.flaws[name])
        self._docket.prove(name, Counter(suspect.request.kind for suspect in guilty))
        witness = outcome.witness
        assert witness
        if outcome.ruling == "for_good":
            self._session.supervisor.distrust(witness.request, name)
        self._guilty.append(name)
        # The rerun is greedy and has shown the fault, so it makes the better incident.
        rerun = lab.scene_of(witness.record)
        convict(witness.record, check, witness.flaws[name])
        record = witness.record if rerun else guilty[0].record
        if self._trial.phase.captured:
            level = self._trial.concurrency
            self._session.capture.of_scene(self._job, self._trial.number, rerun or case.scene, record, level)

    def _adjourn(self, error: Adjourned) -> None:
        record = replace(error.record, trial=self._trial.number)
        ended = Ended(record, [], error.request)
        self._session.recorder.flight.end(ended)
        self._held.append((Heard(error.request, record, {}, ""), ended))
