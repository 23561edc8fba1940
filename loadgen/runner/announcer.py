"""--notify: one post when the first failure is certain, and one at the end."""

from time import monotonic

import anyio

from loadgen.model.summary import Summary
from loadgen.report.notify import Occasion, payload, post
from loadgen.report.summary import summarize
from loadgen.report.words import notices
from loadgen.runner.session import Session
from loadgen.verdict.judge import failure_is_certain
from loadgen.verdict.run import judge_run

_GLANCE_S = 0.1
_LOOK_S = 5  # a whole summary is dear, and only it shows a missed SLO


class Announcer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._fold = session.recorder.fold
        self._url = session.settings.notify
        self._announced = bool(self._url and self._fold.trials) and judge_run(self._fold).failed  # before a resume

    async def watch(self) -> None:
        looked = monotonic()
        while self._url and not self._announced:
            await anyio.sleep(_GLANCE_S)
            if self._surely_failed() or monotonic() - looked > self._look_s():
                looked = monotonic()
                with anyio.CancelScope(shield=True):
                    await self._first_failure(summarize(self._fold, self._session.story, running=True))

    async def finish(self) -> None:
        if self._url:
            summary = summarize(self._fold, self._session.story)
            await self._first_failure(summary)
            await self._post("end", summary)

    def _look_s(self) -> float:
        return self._fold.windows.width if self._fold.windows else _LOOK_S

    def _surely_failed(self) -> bool:
        fold = self._fold
        return bool(fold.outages) or any(failure_is_certain(tally, fold.rules) for tally in fold.trials.values())

    async def _first_failure(self, summary: Summary) -> None:
        if summary.failure and not self._announced:
            self._announced = True
            await self._post("first_failure", summary)

    async def _post(self, occasion: Occasion, summary: Summary) -> None:
        session = self._session
        problem = await post(str(self._url), payload(occasion, summary, session.story), session.settings.proxy)
        if problem:
            session.recorder.warn(notices.not_posted(occasion, problem))
