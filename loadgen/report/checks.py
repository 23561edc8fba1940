"""The summary's `checks`: which were on, and why any was not."""

from loadgen.checks.check import Check
from loadgen.checks.table import CHECKS
from loadgen.model.record import title_of
from loadgen.model.summary import CheckState
from loadgen.protocols.table import NAMES, protocol_named
from loadgen.report.words.answers import WHY_OFF
from loadgen.store.fold import Fold


def check_states(fold: Fold) -> list[CheckState]:
    states = []
    api = fold.run.dialect.api if fold.run.dialect else None
    is_known = api in NAMES  # a later version may have written it
    content = protocol_named(api).answers_with if api and is_known else "text"
    listed = [check for check in CHECKS if content in check.reads or "text" in check.reads]
    for title, check in {title_of(check.name): check for check in listed}.items():
        why = _why_off(check, fold) if content in check.reads else "no_text"
        habits = sorted(fold.habits.get(title, ()))
        states.append(CheckState(check=title, on=not why, why=WHY_OFF.get(why or "", why), habit_of=habits))
    return states


def _why_off(check: Check, fold: Fold) -> str | None:
    run = fold.run
    if run.checks is None and not check.certain:
        return "not_in_version"
    if run.checks is False:
        return "switched_off"
    if check.on_request and not run.check_content:
        return "not_asked"
    return fold.checks_off.get(check.name)
