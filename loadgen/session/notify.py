"""--notify: a post when the first failure is certain, one for each of a hunt's findings, and one at the end."""

from time import monotonic
from typing import NamedTuple

import anyio

from loadgen.model.events import Announced, Suspected
from loadgen.model.format import Json
from loadgen.model.summary import Summary
from loadgen.report import notify
from loadgen.report.hunt import failure_is_listed
from loadgen.report.summary import summarize
from loadgen.session.session import Session
from loadgen.verdict.run import judge_run
from loadgen.verdict.trial import failure_is_certain

_GLANCE_S = 0.1
_LOOK_S = 5  # a whole summary is dear, and only it shows a missed SLO
_MOST_WAITS = 5  # for one notice: a hook that always says "later" is not asked all night


class _Letter(NamedTuple):
    content: Json
    receipt: Announced | None = None  # for the journal


class Notifier:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._state = state = session.recorder.state
        self._url = session.settings.notify
        self._outbox: list[_Letter] = []
        self._waits = 0
        self._looked = monotonic()
        self._findings_told = set(state.hunt.announced)
        self._failure_told = None in state.hunt.announced
        if self._url and state.trials:
            self._failure_told = judge_run(state).failed

    async def watch(self) -> None:
        while self._url:
            await anyio.sleep(_GLANCE_S)
            if self._may_have_news():
                self._looked = monotonic()
                self._gather(summarize(self._state, self._session.command_report, running=True))
            if self._outbox:
                await self._post_next()

    async def finish(self) -> None:
        if not self._url:
            return
        summary = summarize(self._state, self._session.command_report)
        self._gather(summary)
        with anyio.move_on_after(notify.PATIENCE_S):  # for all of them, however many findings there are
            while self._outbox:
                self._close_first(await self._post(self._outbox[0].content))
        for letter in self._outbox:
            self._warn(letter.content, notify.NO_ANSWER)
        content = notify.payload("end", summary, self._session.command_report)
        self._warn(content, await self._post(content))

    def _may_have_news(self) -> bool:
        state = self._state
        if state.hunt.settled - self._findings_told:
            return True
        if self._failure_told:
            return False
        if state.outages or self._suspect():
            return True
        if any(failure_is_certain(trial_stats, state.rules) for trial_stats in state.trials.values()):
            return True
        look_s = state.windows.width if state.windows else _LOOK_S
        return bool(state.trials) and monotonic() - self._looked > look_s

    def _suspect(self) -> Suspected | None:
        """A failure that is no finding. One that has not been tried again may yet become one."""
        for suspected in self._state.hunt.unconfirmed.values():
            suspect = suspected.unconfirmed
            if suspect.fails and (suspect.why != "no_time" or self._state.end):
                return suspected
        return None

    def _gather(self, summary: Summary) -> None:
        hunt = self._state.hunt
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
            self._outbox.append(_Letter(notify.payload("first_failure", summary, self._session.command_report)))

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
            self._session.recorder.warn(not_posted(content["event"], problem.text))


def not_posted(event: str, problem: str) -> str:
    return f"--notify could not post the {event.replace('_', ' ')} notice: {problem}."
