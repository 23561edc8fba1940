"""Holds back the records of suspect answers, since a line of the journal cannot be changed once it is written."""

from collections.abc import Callable

from msgspec.structs import replace

from loadgen.checks.check import Check
from loadgen.checks.docket import Docket
from loadgen.checks.table import convict
from loadgen.model.answers import Heard
from loadgen.model.job import Job
from loadgen.model.request import CANARY, Request
from loadgen.model.traffic import Ended
from loadgen.model.trial import Trial
from loadgen.runner.examiner import Accused, Examiner
from loadgen.runner.lab import Adjourned
from loadgen.runner.session import Session
from loadgen.search.inquest import TRIED_ALONE

_MOST_HELD = 2000  # a kill would lose them
_LONGEST_HOLD_S = 5.0  # a long load pauses then, while a passing fault may still be there


class Remand:
    """For one trial."""

    def __init__(self, session: Session, job: Job, trial: Trial) -> None:
        self._session = session
        self._job = job
        self._trial = trial
        self._docket: Docket = session.supervisor.docket
        self._held: list[tuple[Heard, Ended]] = []
        self._accused: dict[str, Accused] = {}  # by check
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
        suspected = self._docket.note(request, ended.flaws)
        if not suspected or len(self._held) >= _MOST_HELD:
            self._docket.clear(heard)
            return False
        self._hold(heard, ended, suspected)
        return True

    def _hold(self, heard: Heard, ended: Ended, checks: list[str]) -> None:
        for check in checks:
            if check not in self._accused:
                self._accused[check] = Accused(self._session.recorder.flight.around(heard.record))
        groups = [self._accused[check].suspects for check in checks]
        # It will not be sent again, and may be large. A canary is small, and an inquest tells them apart by body.
        if heard.request.kind != CANARY and all(len(suspects) >= TRIED_ALONE for suspects in groups):
            heard = heard._replace(request=replace(heard.request, body=None))
        self._held.append((heard, ended))
        for suspects in groups:
            suspects.append(heard)

    async def examine(self, spend: Callable[[Request], None], paused: bool) -> None:
        examiner = Examiner(self._session, self._job, self._trial, spend)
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
                self._docket.clear(heard)
        return [ended for _, ended in held]

    def _adjourn(self, error: Adjourned) -> None:
        record = replace(error.record, trial=self._trial.number)
        ended = Ended(record, [], error.request)
        self._session.recorder.flight.end(ended)
        self._held.append((Heard(error.request, record, {}, ""), ended))
