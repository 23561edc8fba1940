"""From the smallest plan that shows a failure, to what later episodes must keep clear of."""

from collections import Counter

from msgspec.structs import replace

from loadgen.model.recipe import Hazard, Need, Plan, Recipe
from loadgen.search.hunt.edits import kinds_in, tidy
from loadgen.search.hunt.reducer import PRECISION, Reducer
from loadgen.search.hunt.steering import is_bare
from loadgen.search.hunt.wear import wears
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.recipes import draft_of, ways_of

_WIDER = 1.5  # times the requests, for the same tokens
_SAFE_TOKENS = 0.8  # of those that failed. Each length is known only roughly.
_MOST_NEEDS = 6  # with more, it was hardly shrunk, and no episode would ever match
_RARE = 12  # tries. Requests that fail so seldom, whatever they hold, say nothing of what to avoid.


async def is_token_budget(reducer: Reducer, scope: Scope, widest: int) -> bool:
    """It is, if the same tokens spread evenly over more requests fail too."""
    plan = reducer.best
    kinds = kinds_in(plan)
    lengthy = sum(count for kind, count in kinds.items() if not is_bare(_need(replace(kind, touches=()), scope, True)))
    if len(plan.waves) > 1 or lengthy < 2 or plan.size >= widest:
        return False
    count = min(widest, max(plan.size + 1, int(_WIDER * plan.size)))
    drafts = [draft_of(recipe, scope) for recipe in plan.recipes]
    even = replace(
        max(kinds, key=lambda kind: kind.prompt + kind.answer),
        prompt=round(PRECISION * sum(draft.prompt for draft in drafts) / count),
        answer=max(scope.small.answer, round(PRECISION * sum(draft.answer for draft in drafts) / count)),
    )
    return bool(await reducer.shows(tidy([[even] * count])))


def hazard_of(plan: Plan, reducer: Reducer, scope: Scope, minimal: bool, tries: int, budget: bool) -> Hazard | None:
    """None where nothing tells its requests from any others."""
    counts: Counter[Need] = Counter()
    for kind, count in kinds_in(plan).items():
        need = _need(kind, scope, minimal)
        if plan.times > 1 and wears(kind):  # shorter ones add up too
            need = Need(ways=need.ways)
        ways = tuple(way for way in need.ways if way not in reducer.kept)
        counts[replace(need, ways=ways, longest_prompt=reducer.longest_prompt)] += count * plan.times
    needs = [replace(need, count=count) for need, count in counts.items()]
    telling = tuple(need for need in needs if not is_bare(need))
    if len(telling) > _MOST_NEEDS:
        return None
    if len(plan.waves) > 1 or plan.times > 1:
        return Hazard(needs=telling, together=False) if telling else None
    if budget:
        tokens = sum(draft_of(recipe, scope).tokens for recipe in plan.recipes)
        shared = set.intersection(*(set(need.ways) for need in telling))
        return Hazard(needs=(Need(count=2, ways=tuple(sorted(shared))),), tokens=int(_SAFE_TOKENS * tokens))
    return Hazard(needs=tuple(needs)) if telling or (plan.size > 1 and tries < _RARE) else None


def _need(kind: Recipe, scope: Scope, minimal: bool) -> Need:
    """Where shrinking was cut short, an ordinary length is most likely only left over."""
    small = scope.small
    least_prompt = small.prompt + 1 if minimal else scope.long_prompt
    least_answer = small.answer + 1 if minimal else scope.long_answer
    return Need(
        ways=tuple(sorted(ways_of(kind))),
        prompt=max(least_prompt, int(kind.prompt / PRECISION)) if kind.prompt >= least_prompt else 0,
        answer=max(least_answer, int(kind.answer / PRECISION)) if kind.answer >= least_answer else 0,
    )
