"""Examines the suspect answers of a load: it draws up each charge, holds the inquest, and carries out the ruling."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from loadgen.checks.check import Check
from loadgen.checks.table import CHECKS, convict
from loadgen.model.answers import GUILTY, Heard
from loadgen.model.events import Inquest
from loadgen.model.job import Job
from loadgen.model.record import title_of
from loadgen.model.request import Request
from loadgen.model.trial import Trial
from loadgen.protocols.lengths import falls_short
from loadgen.report.words import answers
from loadgen.runner.lab import ServerLab
from loadgen.runner.session import Session
from loadgen.search.inquest import TRIED_ALONE, Charge, Outcome, hold_inquest
from loadgen.store.flight import Scene


@dataclass
class Accused:
    """The answers that one check suspects."""

    scene: Scene  # round the first
    suspects: list[Heard] = field(default_factory=list)

    @property
    def kinds(self) -> list[str]:
        return sorted({suspect.request.kind for suspect in self.suspects})


class Examiner:
    def __init__(self, session: Session, job: Job, trial: Trial, spend: Callable[[Request], None]) -> None:
        self._session = session
        self._job = job
        self._trial = trial
        self._spend = spend
        self._docket = session.supervisor.docket

    async def examine(self, by_check: dict[str, Accused], answered: int, paused: bool) -> Check | None:
        """One inquest for each check, until one fails the server. Gives that check, or raises `Adjourned`."""
        self._session.progress.doing(answers.EXAMINING)
        for check in CHECKS:
            if accused := by_check.get(check.name):
                lab = ServerLab(self._session.supervisor, self._job, self._spend)
                outcome = await hold_inquest(lab, self._charge(check, accused, answered))
                self._log(check, accused, outcome, lab.sent)
                if outcome.ruling in GUILTY:
                    self._convict(check, accused, outcome, lab)
                    return check
                if paused or outcome.ruling != "habit":
                    for kind in accused.kinds:
                        self._docket.dossier(check.name, kind).fruitless += 1
        return None

    def _charge(self, check: Check, accused: Accused, answered: int) -> Charge:
        witnesses = accused.scene.witnesses
        dossier = self._docket.for_inquest(check.name, accused.suspects[0].request.kind)
        canaries = [canary.request for canary in self._job.canaries if check.judges_canaries]
        if canaries:
            dossier = dataclasses.replace(dossier, references=self._telling(accused) or canaries)
        return Charge(
            check=check,
            suspects=accused.suspects,
            answers=answered,
            overlap=[seen.request for seen, role in witnesses if role != "lead_up"],
            lead_up=[seen.request for seen, role in witnesses if role == "lead_up"],
            proven=check.name in self._docket.proven,
            owed=list(filter(self._is_owed, accused.suspects[:TRIED_ALONE])),
            companions=canaries,
            dossier=dossier,
        )

    def _telling(self, accused: Accused) -> list[Request]:
        """The suspect canaries whose logprobs are known. Any of those shows by itself that the server has changed."""
        bodies = {suspect.request.body for suspect in accused.suspects[:TRIED_ALONE]}
        return [canary.request for canary in self._job.canaries if canary.idle.known and canary.request.body in bodies]

    def _is_owed(self, suspect: Heard) -> bool:
        """It has no tokens, though the server forces lengths."""
        calibration = self._job.calibration
        request, record, *_ = suspect
        forced = request.forced and calibration.honours_length and not calibration.may_stop_early
        return forced and not record.output_tokens and falls_short(0, request.answer_tokens, record.counted_by_server)

    def _log(self, check: Check, accused: Accused, outcome: Outcome, requests: int) -> None:
        event = Inquest(
            trial=self._trial.number,
            check=title_of(check.name),
            kinds=accused.kinds,
            ruling=outcome.ruling,
            requests=requests,
        )
        self._session.recorder.log(event)

    def _convict(self, check: Check, accused: Accused, outcome: Outcome, lab: ServerLab) -> None:
        name = check.name
        habitual = {id(heard) for heard in outcome.habitual}
        guilty = [suspect for suspect in accused.suspects if id(suspect) not in habitual]
        for suspect in guilty:
            convict(suspect.record, check, suspect.flaws[name])
        self._docket.prove(name, Counter(suspect.request.kind for suspect in guilty))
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
