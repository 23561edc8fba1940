"""Episodes avoid known bugs, and give up no more than they must."""

from random import Random

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from loadgen.commands.hunt.avoidance import Avoidance, breaks_rule
from loadgen.model.spec import AvoidRule, Condition, Plan
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.fields import GREEDY
from loadgen.workload.features.table import BY_NAME, draft_of, variants_of, with_feature_values
from tests.fake_server import CHAT

SCOPE = Scope(CHAT, seed=1)
SMALL = SCOPE.small
SEED = ("seed", "seed")
STOP = ("stop", "stop")
TOP_K = ("sampling", "top_k")
HANG_UP = ("cancel", "prefill")
EDGE = ("window-edge", "gap")
VARIANTS = (SEED, STOP, TOP_K, HANG_UP, EDGE)
FEATURE_VALUES = {
    variant: next(
        feature_value
        for feature_value in BY_NAME[variant[0]].feature_values(SCOPE)
        if feature_value.variant == variant[1]
    )
    for variant in VARIANTS
}


def request(*variants, **lengths):
    return with_feature_values(replace(SMALL, **lengths), map(FEATURE_VALUES.get, variants))


def at_once(*specs):
    return Plan((specs,))


def avoided(plan, *avoid_rules):
    """In each of many episodes."""
    avoidance = Avoidance(SCOPE, Random(0))
    return [avoidance.avoid(plan, list(avoid_rules)) for _ in range(40)]


def count(plan, variant):
    return sum(variant in variants_of(spec) for spec in plan.specs)


def meeting(specs, condition):
    drafts = [draft_of(spec, SCOPE) for spec in specs if set(condition.variants) <= variants_of(spec)]
    return sum(
        condition.prompt <= each.prompt <= (condition.longest_prompt or 9999) and each.answer >= condition.answer
        for each in drafts
    )


def holds(wave, avoid_rule):
    enough = len(wave) >= sum(condition.count for condition in avoid_rule.conditions)
    tokens = sum(draft_of(spec, SCOPE).tokens for spec in wave)
    return (
        enough
        and tokens >= avoid_rule.tokens
        and all(meeting(wave, condition) >= condition.count for condition in avoid_rule.conditions)
    )


some_variants = st.lists(st.sampled_from(VARIANTS), max_size=2, unique=True).map(tuple)
specs = st.builds(
    lambda variants, prompt, answer: request(*variants, prompt=prompt, answer=answer),
    some_variants,
    st.sampled_from([SMALL.prompt, 300, 900, 3000]),
    st.sampled_from([SMALL.answer, 500]),
)
waves = st.builds(lambda kinds, times: tuple(kinds) * times, st.lists(specs, min_size=1, max_size=4), st.integers(1, 4))
plans = st.lists(waves, min_size=1, max_size=2).map(lambda listed: Plan(tuple(listed)))
needs = st.builds(
    Condition,
    count=st.integers(1, 4),
    variants=st.lists(st.sampled_from(VARIANTS), max_size=1).map(tuple),
    prompt=st.sampled_from([0, 0, 250]),
    longest_prompt=st.sampled_from([None, None, 1000]),
    answer=st.sampled_from([0, 0, 40]),
)
avoid_rules = st.builds(
    AvoidRule, conditions=st.lists(needs, min_size=1, max_size=2).map(tuple), tokens=st.sampled_from([0, 0, 5000])
)


@given(plans, st.lists(avoid_rules, min_size=1, max_size=3), st.integers(0, 99))
def test_an_edited_plan_breaks_no_rule(plan, known, seed):
    clear = not any(holds(wave, avoid_rule) for wave in plan.waves for avoid_rule in known)
    result = Avoidance(SCOPE, Random(seed)).avoid(plan, known)
    assert clear == (not any(breaks_rule(plan, avoid_rule, SCOPE) for avoid_rule in known))
    assert clear == (result == plan)
    if result:
        assert all(result.waves)
        assert result.size <= plan.size
        assert not any(holds(wave, avoid_rule) for wave in result.waves for avoid_rule in known)


@given(st.lists(plans, min_size=1, max_size=3), st.sampled_from(VARIANTS), st.integers(1, 6))
def test_what_adds_up_never_reaches_its_count_in_one_life_of_the_server(episodes, variant, fatal):
    known = [AvoidRule(conditions=(Condition(count=fatal, variants=(variant,)),), together=False)]
    avoidance = Avoidance(SCOPE, Random(0))
    sent = 0
    for plan in episodes * 2:
        result = avoidance.avoid(plan, known)
        sent += count(result, variant)
        for wave in result.waves:
            avoidance.on_wave(wave, known)
    assert sent < fatal
    assert bool(sent) == (fatal > 1 and any(count(plan, variant) for plan in episodes))


def test_a_fresh_server_may_be_sent_them_again():
    known = [AvoidRule(conditions=(Condition(count=5, variants=(HANG_UP,)),), together=False)]
    plan = at_once(*[request(HANG_UP)] * 4)
    avoidance = Avoidance(SCOPE, Random(0))
    avoidance.on_wave(plan.waves[0], known)
    assert count(avoidance.avoid(plan, known), HANG_UP) == 0
    assert avoidance.limit_reached
    avoidance.on_restart()
    assert not avoidance.limit_reached
    assert count(avoidance.avoid(plan, known), HANG_UP) > 0


def test_each_side_of_a_pair_is_still_tried_and_the_rest_is_kept():
    avoid_rule = AvoidRule(conditions=(Condition(variants=(SEED,)), Condition(variants=(STOP,))))
    results = avoided(at_once(request(SEED, TOP_K), request(STOP, TOP_K)), avoid_rule)
    assert {(count(plan, SEED), count(plan, STOP), count(plan, TOP_K)) for plan in results} == {(1, 0, 2), (0, 1, 2)}


def test_each_of_two_features_of_one_request_is_still_tried():
    results = avoided(at_once(request(SEED, STOP)), AvoidRule(conditions=(Condition(variants=(SEED, STOP)),)))
    assert {(count(plan, SEED), count(plan, STOP)) for plan in results} == {(1, 0), (0, 1)}


def test_a_feature_that_fails_in_a_crowd_is_tried_among_few_and_the_crowd_without_it():
    results = avoided(
        at_once(*[request(SEED)] * 12), AvoidRule(conditions=(Condition(variants=(SEED,)), Condition(count=7)))
    )
    assert {(plan.size, count(plan, SEED)) for plan in results} == {(7, 7), (12, 0)}


def test_a_limit_in_flight_is_approached_to_within_one():
    assert {plan.size for plan in avoided(at_once(*[SMALL] * 30), AvoidRule(conditions=(Condition(count=13),)))} == {12}


def test_a_token_budget_still_allows_a_long_prompt_and_a_crowd():
    avoid_rule = AvoidRule(conditions=(Condition(count=2),), tokens=5000)
    crowd = at_once(*[SMALL] * 30)
    assert set(avoided(crowd, avoid_rule)) == {crowd}
    assert set(avoided(at_once(*[request(prompt=3000)] * 3), avoid_rule)) == {at_once(request(prompt=3000))}


def test_lengths_on_both_sides_of_a_band_are_still_tried():
    avoid_rule = AvoidRule(conditions=(Condition(prompt=700, longest_prompt=1000),))
    [plan] = set(avoided(at_once(request(prompt=300), request(prompt=900), request(prompt=3000)), avoid_rule))
    below, within, above = (spec.prompt for spec in plan.specs)
    assert (below, above) == (300, 3000)
    assert 300 < within < 700


def test_a_pair_in_different_waves_is_left_alone():
    plan = Plan(((request(SEED), SMALL), (request(STOP), SMALL)))
    assert set(avoided(plan, AvoidRule(conditions=(Condition(variants=(SEED,)), Condition(variants=(STOP,)))))) == {
        plan
    }


def test_avoiding_every_variant_of_sampling_keeps_a_request_greedy():
    plan = at_once(with_feature_values(request(TOP_K), [GREEDY]))
    assert set(avoided(plan, AvoidRule(conditions=(Condition(variants=(("sampling", ""),)),)))) == {
        at_once(with_feature_values(SMALL, [GREEDY]))
    }


def test_nothing_is_left_where_any_request_fails():
    assert set(avoided(at_once(SMALL, SMALL), AvoidRule(conditions=(Condition(),)))) == {None}
