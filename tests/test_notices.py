"""--notify: what is posted, when, and how often."""

from types import SimpleNamespace

import anyio
import pytest

from loadgen.commands.hunt.view import HuntReport
from loadgen.model import events
from loadgen.report import notify
from loadgen.report.summary import summarize
from loadgen.session import notify as announcer
from loadgen.session.notify import Notifier
from tests.synthetic_hunts import COMPLETED, EPISODES, SURVEY, found, hunt_state, suspected
from tests.virtual_time import run_in_virtual_time

INTERRUPTED = events.End(stop_reason="interrupted", signal=15)
RESUMED = events.Resumed(gap_s=1)


@pytest.fixture
def hook(monkeypatch):
    """It takes every notice, once it has given the `problems` that a test sets."""
    hook = SimpleNamespace(taken=[], problems=[], takes_s=0, warnings=[])

    async def post(url, content, proxy):
        await anyio.sleep(hook.takes_s)
        if hook.problems:
            return hook.problems.pop(0)
        hook.taken.append(SimpleNamespace(at_s=anyio.current_time(), **content))

    monkeypatch.setattr(notify, "post", post)
    return hook


def announce(hook, state, *happenings, end=COMPLETED, apart_s=1):
    """One session of a hunt. Without an end, it is killed."""
    session = SimpleNamespace(
        recorder=SimpleNamespace(state=state, log=state.add_event, warn=hook.warnings.append),
        settings=SimpleNamespace(notify="hook", proxy=None),
        command_report=HuntReport(),
    )

    async def main():
        teller = Notifier(session)
        async with anyio.create_task_group() as group:
            group.start_soon(teller.watch)
            for event in happenings:
                state.add_event(event)
                await anyio.sleep(apart_s)
            group.cancel_scope.cancel()
        if end:
            state.add_event(end)
            await teller.finish()
        return anyio.current_time()

    return run_in_virtual_time(main)


def told(hook):
    return [notice.event if notice.event == "end" else f"{notice.event}: {notice.message}" for notice in hook.taken]


def test_a_finding_is_announced_when_it_is_shrunk_or_else_at_the_end(hook):
    shrunk = found(title="Shrunk")
    unsure = [suspected(lasting=True, why="no_time"), events.Withdrawn(id=1)]
    announce(hook, hunt_state(), *unsure, found(finished=False), shrunk, shrunk, found(2, finished=False))
    assert told(hook) == ["finding: Shrunk", "finding: Bug 2", "end"]
    assert 3 <= hook.taken[0].at_s < 4
    assert (hook.taken[1].finding["id"], hook.taken[1].failure["incident"]) == (2, "findings/002")


@pytest.mark.parametrize("end", [None, INTERRUPTED], ids=["killed", "interrupted"])
def test_nothing_is_announced_twice_across_a_resume(hook, end):
    state = hunt_state()
    announce(hook, state, found(1), found(2, finished=False), suspected(lasting=True, why="no_time"), end=end)
    state.add_event(RESUMED)
    announce(hook, state, found(2), found(3))
    assert sorted(set(told(hook)) - {"end"}) == sorted(notice for notice in told(hook) if notice != "end")
    assert set(told(hook)) == {"finding: Bug 1", "finding: Bug 2", "finding: Bug 3", "first_failure: Stray 1", "end"}


def test_a_notice_that_a_kill_held_back_is_posted_on_resume(hook):
    state = hunt_state(found(1), suspected(lasting=True), RESUMED)
    announce(hook, state, found(2))
    assert told(hook) == ["finding: Bug 1", "finding: Bug 2", "first_failure: Stray 1", "end"]


def test_only_a_failure_that_is_no_finding_is_a_first_failure(hook):
    announce(hook, hunt_state(), found(), suspected(1), suspected(2, seen=2), suspected(3, lasting=True))
    assert told(hook) == ["finding: Bug 1", "first_failure: Stray 2", "end"]


def test_a_quiet_hunt_is_summarised_only_at_its_end(hook, monkeypatch):
    summaries = []
    monkeypatch.setattr(announcer, "summarize", lambda *given, **more: summaries.append(more) or summarize(*given))
    announce(hook, hunt_state(), SURVEY, EPISODES, suspected(), apart_s=10)
    assert (summaries, told(hook)) == ([{}], ["end"])
    assert "Tested: 3 features" in hook.taken[0].text


def test_a_long_wait_that_the_hook_asks_for_is_kept(hook):
    hook.problems = [notify.Problem("HTTP 429", 20, throttled=True)]
    announce(hook, hunt_state(), found(), apart_s=30)
    assert (told(hook), hook.warnings) == (["finding: Bug 1", "end"], [])
    assert 20 < hook.taken[0].at_s < 21


def test_a_slow_hook_does_not_hold_up_the_end_for_each_finding(hook):
    hook.takes_s = 3
    took_s = announce(hook, hunt_state(*(found(number, finished=False) for number in range(1, 13))))
    assert (took_s, told(hook)) == (notify.TIMEOUT_S + 3, ["finding: Bug 1", "finding: Bug 2", "end"])
    assert "could not post the finding notice" in hook.warnings[0]


def test_discord_gets_text_that_fits_and_pings_nobody():
    loud = "@everyone ``` **" + "😀" * 900
    event = found(title=loud, needs=loud, message=loud)
    state = hunt_state(event)
    document = HuntReport().document(state, summarize(state, HuntReport()))
    notice = notify.as_notice(document, "finding", document.card("finding", 1))
    content = notice["content"]
    assert 1990 < len(content.encode("utf-16-le")) / 2 <= 2000
    assert (content[:4], content.count("``"), content[-4:]) == ("```\n", 2, "\n```")
    assert notice["allowed_mentions"] == {"parse": []}
    assert "@everyone ``` **" in notice["text"]


@pytest.mark.parametrize(
    ("wait", "posts", "problem"), [("0.01", 2, None), ("65", 1, notify.Problem("HTTP 429", 65, throttled=True))]
)
def test_a_throttled_post_is_sent_again_if_there_is_time(mock, wait, posts, problem):
    answers = iter([(429, {}, {"Retry-After": wait}), (204, b"")])
    server = mock(lambda call: call.reply(*next(answers)))
    server.always = True
    assert anyio.run(notify.post, server.url, {"content": "x"}, None) == problem
    assert len(server.calls) == posts
