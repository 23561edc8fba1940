"""Episodes keep clear of known failures, and lose no more than they must."""

from random import Random

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from loadgen.model.recipe import Hazard, Need, Plan
from loadgen.search.hunt.steering import Steering, runs_into
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.recipes import draft_of, ways_of, with_touches
from loadgen.workload.features.sampling import GREEDY
from loadgen.workload.features.table import BY_NAME
from tests.fake_grounds import CHAT

SCOPE = Scope(CHAT, seed=1)
SMALL = SCOPE.small
SEED = ("seed", "seed")
STOP = ("stop", "stop")
TOP_K = ("sampling", "top_k")
HANG_UP = ("cancel", "prefill")
EDGE = ("window-edge", "gap")
WAYS = (SEED, STOP, TOP_K, HANG_UP, EDGE)
TOUCHES = {way: next(touch for touch in BY_NAME[way[0]].touches(SCOPE) if touch.way == way[1]) for way in WAYS}


def request(*ways, **lengths):
    return with_touches(replace(SMALL, **lengths), map(TOUCHES.get, ways))


def at_once(*recipes):
    return Plan((recipes,))


def steered(plan, *hazards):
    """In each of many episodes."""
    steering = Steering(SCOPE, Random(0))
    return [steering.steer(plan, list(hazards)) for _ in range(40)]


def count(plan, way):
    return sum(way in ways_of(recipe) for recipe in plan.recipes)


def meeting(recipes, need):
    drafts = [draft_of(recipe, SCOPE) for recipe in recipes if set(need.ways) <= ways_of(recipe)]
    return sum(
        need.prompt <= each.prompt <= (need.longest_prompt or 9999) and each.answer >= need.answer for each in drafts
    )


def holds(wave, hazard):
    enough = len(wave) >= sum(need.count for need in hazard.needs)
    tokens = sum(draft_of(recipe, SCOPE).tokens for recipe in wave)
    return enough and tokens >= hazard.tokens and all(meeting(wave, need) >= need.count for need in hazard.needs)


some_ways = st.lists(st.sampled_from(WAYS), max_size=2, unique=True).map(tuple)
recipes = st.builds(
    lambda ways, prompt, answer: request(*ways, prompt=prompt, answer=answer),
    some_ways,
    st.sampled_from([SMALL.prompt, 300, 900, 3000]),
    st.sampled_from([SMALL.answer, 500]),
)
waves = st.builds(
    lambda kinds, times: tuple(kinds) * times, st.lists(recipes, min_size=1, max_size=4), st.integers(1, 4)
)
plans = st.lists(waves, min_size=1, max_size=2).map(lambda listed: Plan(tuple(listed)))
needs = st.builds(
    Need,
    count=st.integers(1, 4),
    ways=st.lists(st.sampled_from(WAYS), max_size=1).map(tuple),
    prompt=st.sampled_from([0, 0, 250]),
    longest_prompt=st.sampled_from([None, None, 1000]),
    answer=st.sampled_from([0, 0, 40]),
)
hazards = st.builds(
    Hazard, needs=st.lists(needs, min_size=1, max_size=2).map(tuple), tokens=st.sampled_from([0, 0, 5000])
)


@given(plans, st.lists(hazards, min_size=1, max_size=3), st.integers(0, 99))
def test_a_steered_plan_runs_into_no_hazard(plan, known, seed):
    clear = not any(holds(wave, hazard) for wave in plan.waves for hazard in known)
    result = Steering(SCOPE, Random(seed)).steer(plan, known)
    assert clear == (not any(runs_into(plan, hazard, SCOPE) for hazard in known))
    assert clear == (result == plan)
    if result:
        assert all(result.waves)
        assert result.size <= plan.size
        assert not any(holds(wave, hazard) for wave in result.waves for hazard in known)


@given(st.lists(plans, min_size=1, max_size=3), st.sampled_from(WAYS), st.integers(1, 6))
def test_what_adds_up_never_reaches_its_count_in_one_life_of_the_server(episodes, way, fatal):
    known = [Hazard(needs=(Need(count=fatal, ways=(way,)),), together=False)]
    steering = Steering(SCOPE, Random(0))
    sent = 0
    for plan in episodes * 2:
        result = steering.steer(plan, known)
        sent += count(result, way)
        for wave in result.waves:
            steering.on_wave(wave, known)
    assert sent < fatal
    assert bool(sent) == (fatal > 1 and any(count(plan, way) for plan in episodes))


def test_a_fresh_server_may_be_worn_again():
    known = [Hazard(needs=(Need(count=5, ways=(HANG_UP,)),), together=False)]
    plan = at_once(*[request(HANG_UP)] * 4)
    steering = Steering(SCOPE, Random(0))
    steering.on_wave(plan.waves[0], known)
    assert count(steering.steer(plan, known), HANG_UP) == 0
    assert steering.used_up
    steering.on_fresh()
    assert not steering.used_up
    assert count(steering.steer(plan, known), HANG_UP) > 0


def test_each_side_of_a_pair_is_still_tried_and_the_rest_is_kept():
    hazard = Hazard(needs=(Need(ways=(SEED,)), Need(ways=(STOP,))))
    results = steered(at_once(request(SEED, TOP_K), request(STOP, TOP_K)), hazard)
    assert {(count(plan, SEED), count(plan, STOP), count(plan, TOP_K)) for plan in results} == {(1, 0, 2), (0, 1, 2)}


def test_each_of_two_features_of_one_request_is_still_tried():
    results = steered(at_once(request(SEED, STOP)), Hazard(needs=(Need(ways=(SEED, STOP)),)))
    assert {(count(plan, SEED), count(plan, STOP)) for plan in results} == {(1, 0), (0, 1)}


def test_a_feature_that_fails_in_a_crowd_is_tried_among_few_and_the_crowd_without_it():
    results = steered(at_once(*[request(SEED)] * 12), Hazard(needs=(Need(ways=(SEED,)), Need(count=7))))
    assert {(plan.size, count(plan, SEED)) for plan in results} == {(7, 7), (12, 0)}


def test_a_limit_in_flight_is_approached_to_within_one():
    assert {plan.size for plan in steered(at_once(*[SMALL] * 30), Hazard(needs=(Need(count=13),)))} == {12}


def test_a_token_budget_still_allows_a_long_prompt_and_a_crowd():
    hazard = Hazard(needs=(Need(count=2),), tokens=5000)
    crowd = at_once(*[SMALL] * 30)
    assert set(steered(crowd, hazard)) == {crowd}
    assert set(steered(at_once(*[request(prompt=3000)] * 3), hazard)) == {at_once(request(prompt=3000))}


def test_lengths_on_both_sides_of_a_band_are_still_tried():
    hazard = Hazard(needs=(Need(prompt=700, longest_prompt=1000),))
    [plan] = set(steered(at_once(request(prompt=300), request(prompt=900), request(prompt=3000)), hazard))
    below, within, above = (recipe.prompt for recipe in plan.recipes)
    assert (below, above) == (300, 3000)
    assert 300 < within < 700


def test_a_pair_in_different_waves_is_left_alone():
    plan = Plan(((request(SEED), SMALL), (request(STOP), SMALL)))
    assert set(steered(plan, Hazard(needs=(Need(ways=(SEED,)), Need(ways=(STOP,)))))) == {plan}


def test_avoiding_every_way_of_sampling_keeps_a_request_greedy():
    plan = at_once(with_touches(request(TOP_K), [GREEDY]))
    assert set(steered(plan, Hazard(needs=(Need(ways=(("sampling", ""),)),)))) == {
        at_once(with_touches(SMALL, [GREEDY]))
    }


def test_nothing_is_left_where_any_request_fails():
    assert set(steered(at_once(SMALL, SMALL), Hazard(needs=(Need(),)))) == {None}
