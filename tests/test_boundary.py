"""The ramp's search, without sockets."""

import random

import anyio
from hypothesis import given
from hypothesis import strategies as st

from loadgen.experiments.boundary import Result, doubling, find_boundary


class Model:
    """A restartable server. `fails(level, wear)` is asked for each request."""

    def __init__(self, fails):
        self.fails, self.wear, self.fresh, self.results = fails, 5, True, []

    async def level(self, phase, level, at_least=0, fresh=False):
        if fresh or (self.results and self.results[-1].failed):
            self.wear, self.fresh = 0, True
        failed, sent = False, 0
        while not failed and sent < max(3 * level, at_least):
            sent += 1
            failed = self.fails(level, self.wear + sent)
        sent = max(sent, level)
        self.wear += sent
        self.results.append(Result(level, failed, sent, (self.wear, self.wear * 100), self.fresh))
        self.fresh = False
        return self.results[-1]

    def expect(self, trials, restarts):
        self.expected = trials


def search(fails, levels=None, resolution=1):
    model = Model(fails)
    conclusion = anyio.run(find_boundary, model, levels or doubling(256), resolution)
    return conclusion, min((result.level for result in model.results if result.failed), default=None), model


def test_doubling_ends_on_the_top():
    assert (doubling(1), doubling(8), doubling(12)) == ([1], [1, 2, 4, 8], [1, 2, 4, 8, 12])


@given(st.integers(1, 255), st.sampled_from([None, [8, 64, 256], [256]]))
def test_a_limit_is_found_exactly_and_both_sides_are_confirmed(limit, levels):
    conclusion, lowest, model = search(lambda level, _: level > limit, levels)
    assert (conclusion, lowest) == (("boundary_found", "load"), limit + 1)
    assert [result.failed for result in model.results if result.level == limit + 1].count(True) >= 2
    assert model.results[-1][:2] == (limit, False)
    climbed = next(n for n, result in enumerate(model.results, 1) if result.failed)
    assert len(model.results) - climbed <= model.expected


@given(st.integers(1, 255), st.integers(1, 32))
def test_the_bracket_is_no_wider_than_the_resolution(limit, resolution):
    _, lowest, model = search(lambda level, _: level > limit, resolution=resolution)
    assert 0 < lowest - max(result.level for result in model.results if not result.failed) <= resolution


def test_a_healthy_server_is_only_climbed():
    conclusion, lowest, model = search(lambda *_: False)
    assert (conclusion, lowest, len(model.results)) == (("max_concurrency", None), None, 9)


def test_failing_alone_is_the_requests_doing():
    assert search(lambda *_: True, [8, 64])[:2] == (("boundary_found", "request"), 1)


@given(st.integers(12, 1500))
def test_wear_never_fakes_a_boundary(lasts):
    assert search(lambda _, wear: wear > lasts)[0].depends_on == "history"


def test_luck_is_nearly_always_called_chance():
    causes = []
    for seed in range(300):
        rng = random.Random(seed)
        causes.append(search(lambda *_, rng=rng, rate=(0.005, 0.02, 0.1)[seed % 3]: rng.random() < rate)[0].depends_on)
    assert causes.count("chance") >= 0.93 * len(causes)
