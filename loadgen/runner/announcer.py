"""--notify: a post when the first failure is certain, one for each of a hunt's findings, and one at the end."""

from time import monotonic
from typing import NamedTuple

import anyio

from loadgen.model.events import Announced, Suspected
from loadgen.model.format import Json
from loadgen.model.summary import Summary
from loadgen.report import notify
from loadgen.report.catch import failure_is_listed
from loadgen.report.summary import summarize
from loadgen.report.words import notices
from loadgen.runner.session import Session
from loadgen.verdict.judge import failure_is_certain
from loadgen.verdict.run import judge_run

_GLANCE_S = 0.1
_LOOK_S = 5  # a whole summary is dear, and only it shows a missed SLO
_MOST_WAITS = 5  # for one notice: a hook that always says "later" is not asked all night


class _Letter(NamedTuple):
    content: Json
    receipt: Announced | None = None  # for the journal


class Announcer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._fold = fold = session.recorder.fold
        self._url = session.settings.notify
        self._outbox: list[_Letter] = []
        self._waits = 0
        self._looked = monotonic()
        self._findings_told = set(fold.hunt.announced)
        self._failure_told = None in fold.hunt.announced
        if self._url and fold.trials:
            self._failure_told = judge_run(fold).failed

    async def watch(self) -> None:
        while self._url:
            await anyio.sleep(_GLANCE_S)
            if self._may_have_news():
                self._looked = monotonic()
                self._gather(summarize(self._fold, self._session.story, running=True))
            if self._outbox:
                await self._post_next()

    async def finish(self) -> None:
        if not self._url:
            return
        summary = summarize(self._fold, self._session.story)
        self._gather(summary)
        with anyio.move_on_after(notify.PATIENCE_S):  # for all of them, however many findings there are
            while self._outbox:
                self._close_first(await self._post(self._outbox[0].content))
        for letter in self._outbox:
            self._warn(letter.content, notify.NO_ANSWER)
        content = notify.payload("end", summary, self._session.story)
        self._warn(content, await self._post(content))

    def _may_have_news(self) -> bool:
        fold = self._fold
        if fold.hunt.settled - self._findings_told:
            return True
        if self._failure_told:
            return False
        if fold.outages or self._suspect():
            return True
        if any(failure_is_certain(tally, fold.rules) for tally in fold.trials.values()):
            return True
        look_s = fold.windows.width if fold.windows else _LOOK_S
        return bool(fold.trials) and monotonic() - self._looked > look_s

    def _suspect(self) -> Suspected | None:
        """A failure that is no finding. One that has not been tried again may yet become one."""
        for suspected in self._fold.hunt.unconfirmed.values():
            suspect = suspected.unconfirmed
            if suspect.fails and (suspect.why != "no_time" or self._fold.end):
                return suspected
        return None

    def _gather(self, summary: Summary) -> None:
        hunt = self._fold.hunt
        for number in sorted(hunt.settled - self._findings_told):
            self._findings_told.add(number)
            self._outbox.append(
                _Letter(notify.finding_payload(hunt.findings[number], summary), Announced(finding=number))
            )
        if self._failure_told:
            return
        if suspected := self._suspect():
            self._failure_told = True
            self._outbox.append(_Letter(notify.unconfirmed_payload(suspected, summary), Announced(finding=None)))
        elif summary.failure and not failure_is_listed(summary):
            self._failure_told = True
            self._outbox.append(_Letter(notify.payload("first_failure", summary, self._session.story)))

    async def _post_next(self) -> None:
        with anyio.CancelScope(shield=True):  # a post that is cut off may have arrived or not
            problem = await self._post(self._outbox[0].content)
        if problem and problem.throttled and self._waits < _MOST_WAITS:
            self._waits += 1
            await anyio.sleep(problem.again_in_s or 0)
            return
        self._waits = 0
        self._close_first(problem)

    def _close_first(self, problem: notify.Problem | None) -> None:
        """The receipt comes after the post: a kill between the two repeats a notice, and none is ever lost."""
        letter = self._outbox.pop(0)
        if letter.receipt:
            self._session.recorder.log(letter.receipt)
        self._warn(letter.content, problem)

    async def _post(self, content: Json) -> notify.Problem | None:
        return await notify.post(str(self._url), content, self._session.settings.proxy)

    def _warn(self, content: Json, problem: notify.Problem | None) -> None:
        if problem:
            self._session.recorder.warn(notices.not_posted(content["event"], problem.text))
