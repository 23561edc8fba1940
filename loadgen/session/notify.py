"""Decides when --notify posts: at the first certain failure, for each finding of a hunt, and at the end."""

from time import monotonic
from typing import NamedTuple

import anyio
import msgspec
from msgspec.structs import replace

from loadgen.model.events import Announced, Suspected
from loadgen.model.failure import Failure
from loadgen.model.format import Json
from loadgen.model.summary import Summary
from loadgen.report import notify
from loadgen.report.command import failure_for_notice
from loadgen.report.document import Card, Document
from loadgen.report.summary import summarize
from loadgen.session.session import Session
from loadgen.verdict.run import judge_run
from loadgen.verdict.trial import failure_is_certain

_POLL_S = 0.1
_SUMMARIZE_EVERY_S = 5  # a whole summary is costly, but nothing else shows a missed SLO
_MOST_WAITS = 5  # for one notice, so that a webhook that always answers 429 is not asked all night


class _Pending(NamedTuple):
    notice: Json
    receipt: Announced | None = None  # goes into the journal, so that a resumed run does not post it again


class Notifier:
    """Watches a run, and posts each piece of news once."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._state = state = session.recorder.state
        self._url = session.settings.notify
        self._outbox: list[_Pending] = []
        self._waits = 0
        self._last_summarized = monotonic()
        self._findings_queued = set(state.hunt.announced)
        self._failure_queued = None in state.hunt.announced
        if self._url and state.trials:
            self._failure_queued = judge_run(state).failed

    async def watch(self) -> None:
        while self._url:
            await anyio.sleep(_POLL_S)
            if self._may_have_news():
                self._last_summarized = monotonic()
                self._queue_news(summarize(self._state, self._session.command_report, running=True))
            if self._outbox:
                await self._post_next()

    async def finish(self) -> None:
        if not self._url:
            return
        summary = summarize(self._state, self._session.command_report)
        self._queue_news(summary)
        with anyio.move_on_after(notify.TIMEOUT_S):  # for all of them, however many findings there are
            while self._outbox:
                self._dequeue(await self._post(self._outbox[0].notice))
        for pending in self._outbox:
            self._warn(pending.notice, notify.NO_ANSWER)
        notice = notify.as_notice(self._document(summary), "end")
        self._warn(notice, await self._post(notice))

    def _may_have_news(self) -> bool:
        state = self._state
        if state.hunt.settled - self._findings_queued:
            return True
        if self._failure_queued:
            return False
        if state.outages or self._unconfirmed_failure():
            return True
        if any(failure_is_certain(trial_stats, state.rules) for trial_stats in state.trials.values()):
            return True
        every_s = state.windows.width if state.windows else _SUMMARIZE_EVERY_S
        return bool(state.trials) and monotonic() - self._last_summarized > every_s

    def _unconfirmed_failure(self) -> Suspected | None:
        """Return one that fails the hunt. One that is still to be tried again waits, as it may become a finding."""
        for suspected in self._state.hunt.unconfirmed.values():
            entry = suspected.unconfirmed
            if entry.fails and (entry.why != "no_time" or self._state.end):
                return suspected
        return None

    def _queue_news(self, summary: Summary) -> None:
        hunt = self._state.hunt
        for number in sorted(hunt.settled - self._findings_queued):
            self._findings_queued.add(number)
            found = hunt.findings[number]
            document = self._document(summary)
            notice = _card_notice(document, "finding", document.card("finding", number), found.failure)
            notice["finding"] = msgspec.to_builtins(found.finding)
            self._outbox.append(_Pending(notice, Announced(finding=number)))
        if self._failure_queued:
            return
        if suspected := self._unconfirmed_failure():
            self._failure_queued = True
            document = self._document(summary)
            card = document.card("unconfirmed", suspected.unconfirmed.id)
            notice = _card_notice(document, "first_failure", card, suspected.failure)
            self._outbox.append(_Pending(notice, Announced(finding=None)))
        elif summary.failure and not summary.failure_is_listed:
            self._failure_queued = True
            self._outbox.append(_Pending(notify.as_notice(self._document(summary), "first_failure")))

    def _document(self, summary: Summary) -> Document:
        return self._session.command_report.document(self._state, summary)

    async def _post_next(self) -> None:
        with anyio.CancelScope(shield=True):  # nobody could tell whether a cancelled post had arrived
            problem = await self._post(self._outbox[0].notice)
        if problem and problem.throttled and self._waits < _MOST_WAITS:
            self._waits += 1
            await anyio.sleep(problem.again_in_s or 0)
            return
        self._waits = 0
        self._dequeue(problem)

    def _dequeue(self, problem: notify.Problem | None) -> None:
        """Record the first notice as posted. A kill just before this repeats the notice, and never loses it."""
        pending = self._outbox.pop(0)
        if pending.receipt:
            self._session.recorder.log(pending.receipt)
        self._warn(pending.notice, problem)

    async def _post(self, notice: Json) -> notify.Problem | None:
        return await notify.post(str(self._url), notice, self._session.settings.proxy)

    def _warn(self, notice: Json, problem: notify.Problem | None) -> None:
        if problem:
            self._session.recorder.warn(problem.warning(notice))


def _card_notice(document: Document, event: notify.Event, card: Card, failure: Failure) -> Json:
    """Return a notice whose text, `message` and `failure` are all about this one card."""
    keys = {"message": card.title, "failure": failure_for_notice(replace(failure, incident=card.folder))}
    return notify.as_notice(document, event, card) | keys
