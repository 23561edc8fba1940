"""--known: what an earlier hunt found, and whether this one can try it again."""

from pathlib import Path
from typing import NamedTuple

from loadgen.model.endpoint import Dialect
from loadgen.model.events import Rechecked
from loadgen.model.hunt import KnownFinding
from loadgen.model.recipe import Plan, Touch
from loadgen.report.words import hunting, refusals
from loadgen.settings.options import Settings
from loadgen.store.fold import Fold, load_fold
from loadgen.workload.features.bases import CANARY, WORKLOAD
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.recipes import features_in
from loadgen.workload.features.routing import APIS, MODELS
from loadgen.workload.features.sampling import GREEDY
from loadgen.workload.features.table import BY_NAME


class Known(NamedTuple):
    findings: tuple[Rechecked, ...] = ()
    dialect: Dialect | None = None  # of the server that had them


def known_for(settings: Settings, resumed: Fold | None) -> Known:
    """A hunt that is resumed has them in its own journal, so the earlier one may be gone by now."""
    if not settings.known:
        return Known()
    if not resumed:
        return _read(Path(settings.known))
    if Path(settings.known) != Path(str(resumed.run.given_options.get("known"))):
        raise refusals.differs_on_resume("known")
    return Known()


def _read(path: Path) -> Known:
    """An earlier hunt's findings, with those that it knew itself and did not see mended."""
    fold = load_fold(path)
    if fold.run.command != "hunt":
        raise hunting.not_a_hunt(fold.folder, fold.run.command)
    unmended = (each for each in fold.hunt.known.values() if each.known.status != "mended")
    entries = [(each.known.title, each.known.folder, each.trail) for each in unmended]
    for found in fold.hunt.findings.values():
        entries.append((found.finding.title, str(fold.folder / found.finding.folder), found.trail))
    findings = tuple(
        Rechecked(known=KnownFinding(id=number, title=title, status="untried", folder=folder), trail=trail)
        for number, (title, folder, trail) in enumerate(entries, 1)
    )
    return Known(findings, fold.run.dialect or None)


def can_try(plan: Plan, scope: Scope, settings: Settings) -> bool:
    """A plan that this server or these options would change passes for that reason, and is not mended by it."""
    if plan.width > settings.max_concurrency:
        return False
    for recipe in plan.recipes:
        if recipe.prompt + recipe.answer > scope.window:
            return False
        if not all(_is_offered(touch, scope) for touch in recipe.touches):
            return False
    return all(features_in(wave, scope).isdisjoint(settings.skip) for wave in plan.waves)


def _is_offered(touch: Touch, scope: Scope) -> bool:
    if touch == GREEDY or touch.feature == CANARY.name:
        return True
    if touch.feature == WORKLOAD.name:
        return bool(scope.own)
    offered = BY_NAME[touch.feature].touches(scope) if touch.feature in BY_NAME else []
    if touch.feature in (MODELS.name, APIS.name):  # their values name what the server has
        return touch in offered
    return any(other.way == touch.way for other in offered)
