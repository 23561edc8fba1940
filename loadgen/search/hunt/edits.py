"""Ways to make a plan smaller."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import count

from msgspec.structs import replace

from loadgen.model.recipe import Plan, Recipe, Touch
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.lengths import BLOCK_EDGE
from loadgen.workload.features.recipes import Way, draft_of, keeping, kind_of, ways_of, with_touches
from loadgen.workload.features.reuse import SHARED_PREFIX

Edit = Callable[[Recipe], Recipe]


def kinds_in(plan: Plan) -> Counter[Recipe]:
    return Counter(map(kind_of, plan.recipes))


def ways_in(plan: Plan) -> list[Way]:
    return sorted(set().union(*map(ways_of, plan.recipes)))


def tidy(waves: Iterable[Iterable[Recipe]]) -> Plan:
    """With no empty wave, and each starting at zero."""
    tidied = []
    for wave in filter(None, map(tuple, waves)):
        tidied.append(tuple(replace(recipe, at=round(recipe.at - wave[0].at, 3)) for recipe in wave))
    return Plan(tuple(tidied))


def edited(plan: Plan, edit: Edit, kind: Recipe | None = None) -> Plan:
    """Every request, or those of one kind."""
    return tidy([edit(recipe) if kind in (None, kind_of(recipe)) else recipe for recipe in wave] for wave in plan.waves)


def edited_once(plan: Plan, edit: Edit, kind: Recipe, place: int) -> Plan:
    """The request of that kind at that place among them."""
    places = count()
    return edited(plan, lambda recipe: edit(recipe) if next(places) == place else recipe, kind)


def together(plan: Plan) -> Plan:
    return edited(plan, kind_of)


def in_sequence(plan: Plan) -> Plan:
    return tidy([recipe] for recipe in plan.recipes)


def with_only(ways: Collection[Way]) -> Edit:
    return lambda recipe: keeping(recipe, lambda touch: (touch.feature, touch.way) in ways)


def without(way: Way) -> Edit:
    return lambda recipe: keeping(recipe, lambda touch: (touch.feature, touch.way) != way)


def into(kind: Recipe) -> Edit:
    return lambda recipe: replace(kind, at=recipe.at)


def with_opening(number: int) -> Edit:
    """Where a request shares an opening, it is this one."""

    def edit(recipe: Recipe) -> Recipe:
        shares = any(touch.feature == SHARED_PREFIX.name for touch in recipe.touches)
        return with_touches(recipe, [Touch(SHARED_PREFIX.name, SHARED_PREFIX.name, str(number))] * shares)

    return edit


def as_lengths(kind: Recipe, scope: Scope) -> Iterator[Recipe]:
    """An image or a turn may be needed only for the tokens that it adds."""
    draft = draft_of(kind, scope)
    for way in sorted(ways_of(kind)):
        bare = without(way)(kind)
        left = draft_of(bare, scope)
        if left.tokens < draft.tokens:
            yield replace(bare, prompt=draft.prompt + draft.extra - left.extra)


def as_edges(kind: Recipe, scope: Scope) -> list[Recipe]:
    """Or for the edge of a block, on which those tokens happen to put the prompt."""
    counted = keeping(kind, lambda touch: touch.feature not in BLOCK_EDGE.clashes)
    edges = {touch.way: touch for touch in BLOCK_EDGE.touches(scope)}  # the largest block is a multiple of all
    return [with_touches(counted, [edge]) for edge in edges.values() if counted != kind]


def prompt_up_to(tokens: int) -> Edit:
    return lambda recipe: replace(recipe, prompt=min(recipe.prompt, tokens))


def answer_up_to(tokens: int, smallest: int) -> Edit:
    """One that is small is no longer asked to be brief, or it would hardly overlap another."""
    return lambda recipe: replace(recipe, answer=min(recipe.answer, tokens), brief=recipe.brief and tokens > smallest)


def with_first(plan: Plan, kind: Recipe, left: int) -> Plan:
    """The first ones stay: a request of another kind may have to find them there."""
    places = count()
    return tidy([each for each in wave if kind_of(each) != kind or next(places) < left] for wave in plan.waves)


def with_count(plan: Plan, kind: Recipe, left: int) -> Plan:
    """The last ones stay: a limit strikes the request that passes it."""
    surplus = kinds_in(plan)[kind] - left
    waves = []
    for wave in plan.waves:
        kept = []
        for recipe in wave:
            if surplus > 0 and kind_of(recipe) == kind:
                surplus -= 1
            else:
                kept.append(recipe)
        waves.append(kept)
    return tidy(waves)
