"""Draw episodes. Each has few features, since a bug that needs two of them rarely shows when all are on."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import combinations
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.commands.hunt.runner import MOST_TOKENS, Attempt, PlanRunner
from loadgen.commands.hunt.survey import SupportedFeatures
from loadgen.model.format import Metrics
from loadgen.model.spec import FeatureValue, Plan, RequestSpec, Wave
from loadgen.workload.features.clients import BURST
from loadgen.workload.features.feature import Feature, between, clash
from loadgen.workload.features.fields import GREEDY
from loadgen.workload.features.lengths import FORCED_LENGTH
from loadgen.workload.features.table import (
    BY_NAME,
    FEATURES,
    SMALLEST_BURST,
    canary_spec,
    draft_of,
    features_in,
    user_spec,
    with_feature_values,
)

Pair = tuple[str, str]

_FEATURES = (2, 5)  # in one episode
_KINDS = (1, 4)  # of request in one episode
_WAVES = (1, 1, 2, 3)
_EXTRA_WORDS = 48  # in an ordinary prompt, at most. From about half of that, it asks for its marker back.
# The shares of episodes that have what makes a wrong answer show.
_GREEDY = 0.7
_FORCED = 0.4
_CANARIES = 0.6
_CANARY_EVERY = 4  # requests
_MOST_CANARIES = 4  # in a wave: one of each
_PRIMED = 0.3  # begin with one request of each kind, which a cache then holds
_FULL_WIDTH = 0.15
_FROM_NOVEL = 0.2  # vary an episode that brought something new
_NOVEL_KEPT = 32
_NEWS_KEPT = 10_000
_SPREAD = (0.3, 3)  # of a wave's starts, in the times that a small request takes
_USUAL_TIMES = 12  # an episode takes this many times as long as a small request, and one in n takes n times that
_SHORTEST_S = 0.6
# Two fields that cannot share a request are the cheapest bug to find, so a hunt begins with many processions.
_FIELDS = 4  # in one of their requests. With more, one hides what two others would do.
_EARLY_ROUNDS = 4  # times that each pair is sent, with any of its values, while every second episode is one
_LATER_PROCESSIONS = 0.03
_QUICK_TIMES = 4  # a field makes a small request take at most this many times as long, which leaves room for JSON


class _Shape(NamedTuple):
    waves: int
    burst: bool
    primed: bool
    canaries: bool


class EpisodeGenerator:
    def __init__(
        self, runner: PlanRunner, menu: SupportedFeatures, max_concurrency: int, longest_s: float, rng: Random
    ) -> None:
        self.met: set[Pair] = set()
        self._runner = runner
        self._menu = menu
        self._max_concurrency = max_concurrency
        self._longest_s = longest_s
        self._rng = rng
        self._names = sorted(menu.feature_values)
        # Counted when drawn, since steering may never let a pair meet.
        self._drawn = Counter(dict.fromkeys(combinations(self._names, 2), 0))
        self._chosen: list[str] = []
        self._novel: deque[list[str]] = deque(maxlen=_NOVEL_KEPT)
        self._news: set[Hashable] = set()
        self._fields = [name for name in self._names if self._is_field(BY_NAME[name])]
        joinable = (pair for pair in combinations(self._fields, 2) if not clash(*map(BY_NAME.__getitem__, pair)))
        self._joined = Counter(dict.fromkeys(joinable, 0))  # in one request of a procession
        self._in_procession = False

    def draw(self) -> Plan:
        self._in_procession = self._wants_procession()
        return self._procession() if self._in_procession else self._batches()

    def _batches(self) -> Plan:
        rng = self._rng
        self._chosen = self._choose()
        self._drawn.update(combinations(sorted(self._chosen), 2))
        kinds = self._kinds([BY_NAME[name] for name in self._chosen])
        burst = BURST.name in self._chosen
        width = between(rng, max(len(kinds), SMALLEST_BURST * burst), self._max_concurrency)
        if rng.random() < _FULL_WIDTH:
            width = self._max_concurrency
        shape = _Shape(rng.choice(_WAVES), burst, rng.random() < _PRIMED, rng.random() < _CANARIES)
        return self._affordable(kinds, min(width, self._max_concurrency), shape)

    def note(self, attempt: Attempt, metrics: Metrics) -> list[Pair]:
        """Gives the pairs that have met for the first time."""
        if self._in_procession:  # its pairs have yet to meet under load
            return []
        scope = self._runner.scope
        pairs = {pair for wave in attempt.plan.waves for pair in combinations(sorted(features_in(wave, scope)), 2)}
        new = sorted(pairs - self.met)
        self.met.update(new)
        news = set(self._signals(attempt, metrics)) - self._news
        if news and len(self._news) < _NEWS_KEPT:
            self._news |= news
            self._novel.append(self._chosen)
        return new

    def _is_field(self, feature: Feature) -> bool:
        """It changes one request, costs no time, and leaves nothing behind."""
        if feature.leaves_state_after or feature.brings or feature.requires or feature.shows_in:
            return False
        small = self._runner.scope.small
        wave_s = self._runner.latency.wave_s
        slowest_s = max(
            wave_s((with_feature_values(small, [feature_value]),))
            for feature_value in self._menu.feature_values[feature.name]
        )
        return slowest_s <= _QUICK_TIMES * wave_s((small,))

    def _wants_procession(self) -> bool:
        if self._in_procession or not self._joined or not self._chosen:
            return False
        return min(self._joined.values()) < _EARLY_ROUNDS or self._rng.random() < _LATER_PROCESSIONS

    def _procession(self) -> Plan:
        """Requests one after another, each with fields that have seldom shared one."""
        allowed_s = min(self._usual_s, self._runner.left_s / 2)
        waves: list[Wave] = []
        for _ in range(min(_USUAL_TIMES, len(self._joined))):
            greedy = self._rng.random() < _GREEDY and self._menu.takes_greedy
            waves.append((self._spec(self._join(), greedy, forced=False),))
            if self._runner.latency.plan_s(Plan(tuple(waves))) > allowed_s:
                break
        return Plan(tuple(waves))

    def _join(self) -> list[Feature]:
        joined = self._joined
        rng = self._rng
        names = list(min(joined, key=lambda pair: joined[pair] + rng.random()))
        while len(names) < _FIELDS:
            added = {name: [_pair(name, other) for other in names] for name in self._fields}
            free = {name: pairs for name, pairs in added.items() if all(pair in joined for pair in pairs)}
            if not free:
                break
            names.append(min(free, key=lambda name: sum(joined[pair] for pair in free[name]) + rng.random()))
        joined.update(combinations(sorted(names), 2))
        return [BY_NAME[name] for name in names]

    @property
    def _usual_s(self) -> float:
        return max(_SHORTEST_S, _USUAL_TIMES * self._runner.latency.wave_s((self._runner.scope.small,)))

    def _signals(self, attempt: Attempt, metrics: Metrics) -> Iterator[Hashable]:
        """Numbers count by their order of magnitude."""
        for result in attempt.results:
            yield result.record.outcome, result.record.status, result.record.finish_reason, *result.flaws
        yield "slowness", int(attempt.seconds / self._runner.latency.plan_s(attempt.plan)).bit_length()
        for name, value in metrics.items():
            yield name, f"{value:.0e}"[-3:]

    def _choose(self) -> list[str]:
        rng = self._rng
        size = min(rng.randint(*_FEATURES), len(self._names))
        if not self._drawn:
            return self._names[:size]
        if self._novel and rng.random() < _FROM_NOVEL:
            earlier = rng.choice(self._novel)
            chosen = rng.sample(earlier, min(len(earlier), size - 1))
        else:
            chosen = list(min(self._drawn, key=lambda pair: self._staleness([pair])))
        while len(chosen) < size:
            others = [name for name in self._names if name not in chosen]
            chosen.append(min(others, key=lambda name: self._staleness((name, other) for other in chosen)))
        return chosen

    def _staleness(self, pairs: Iterable[Pair]) -> float:
        ordered = [_pair(*pair) for pair in pairs]
        return sum(self._drawn[pair] + 2 * (pair in self.met) for pair in ordered) + self._rng.random()

    def _kinds(self, chosen: list[Feature]) -> list[RequestSpec]:
        """Each takes a part of the features, so that they meet both within a request and within a batch."""
        rng = self._rng
        parts: list[list[Feature]] = [[] for _ in range(min(rng.randint(*_KINDS), self._max_concurrency))]
        for feature in chosen:
            free = [part for part in parts if not any(clash(feature, other) for other in part)]
            if not free:
                parts.append([])
                free = parts[-1:]
            for part in rng.sample(free, rng.randint(1, max(1, len(free) - 1))):
                part.append(feature)
        greedy = rng.random() < _GREEDY and self._menu.takes_greedy
        forced = rng.random() < _FORCED and FORCED_LENGTH.name in self._menu.feature_values
        return [self._spec(part, greedy, forced) for part in parts]

    def _spec(self, part: list[Feature], greedy: bool, forced: bool) -> RequestSpec:
        scope = self._runner.scope
        names = {name for feature in part for name in (feature.name, feature.brings, feature.requires)}
        spec = replace(scope.small, prompt=scope.small.prompt + self._rng.randint(0, _EXTRA_WORDS))
        if scope.user_requests:
            spec = user_spec(scope, self._rng.randrange(len(scope.user_requests)))
        if greedy:
            spec = with_feature_values(spec, [GREEDY])
        for feature in FEATURES:
            if feature.name in names:
                spec = feature.resize(with_feature_values(spec, self._feature_values(feature)), self._rng, scope)
        if forced and not spec.brief and not any(feature.ends_answer for feature in part):
            spec = with_feature_values(spec, self._feature_values(FORCED_LENGTH))
        return spec

    def _feature_values(self, feature: Feature) -> list[FeatureValue]:
        feature_values = self._menu.feature_values.get(feature.name)
        if feature_values is None:  # it was left out by a flag, and one that requires it was not
            feature_values = feature.feature_values(self._runner.scope) if _is_required(feature) else []
        count = self._rng.randint(1, len(feature_values)) if feature.combines and feature_values else 1
        return self._rng.sample(feature_values, min(count, len(feature_values)))

    def _affordable(self, kinds: list[RequestSpec], width: int, shape: _Shape) -> Plan:
        """Most episodes are short. Fewer requests come before shorter ones, since a length may be what matters."""
        pace = self._runner.latency
        scope = self._runner.scope
        usual_s = self._usual_s
        allowed_s = min(usual_s / (1 - self._rng.random()), max(usual_s, self._longest_s), self._runner.left_s / 2)
        fewest = min(width, max(len(kinds), SMALLEST_BURST * shape.burst))
        while True:
            plan = self._arrange(kinds, width, shape)
            tokens = sum(draft_of(spec, scope).prompt for spec in plan.specs)
            if pace.plan_s(plan) <= allowed_s and tokens <= MOST_TOKENS / 2:
                return plan
            slowest = max(kinds, key=lambda kind: pace.wave_s((kind,)))
            shorter = self._shorter(slowest)
            if shape.waves > 1 or shape.primed:
                shape = _Shape(1, shape.burst, False, shape.canaries)
            elif shorter != slowest and (pace.wave_s((slowest,)) > allowed_s / 2 or width == fewest):
                kinds = [shorter if kind == slowest else kind for kind in kinds]
            elif width > fewest:
                width = max(fewest, width * 2 // 3)
            else:
                return plan

    def _shorter(self, kind: RequestSpec) -> RequestSpec:
        """In whatever takes it longer, and never so far that a length is no longer long."""
        scope = self._runner.scope
        halved = (
            replace(kind, prompt=min(kind.prompt, max(scope.long_prompt, kind.prompt // 2))),
            replace(kind, answer=min(kind.answer, max(scope.long_answer, kind.answer // 2))),
        )
        return min((kind, *halved), key=lambda each: self._runner.latency.wave_s((each,)))

    def _arrange(self, kinds: list[RequestSpec], width: int, shape: _Shape) -> Plan:
        waves = [self._wave(kinds, width, shape) for _ in range(shape.waves)]
        primers = [(kind,) for kind in kinds] if shape.primed else []
        return Plan((*primers, *waves))

    def _wave(self, kinds: list[RequestSpec], width: int, shape: _Shape) -> Wave:
        """Any start of it has every kind, since steering may cut it short."""
        rng = self._rng
        scope = self._runner.scope
        opening = rng.sample(kinds, len(kinds))
        specs = [*opening, *rng.choices(kinds, [rng.random() for _ in kinds], k=width)][:width]
        if shape.canaries and scope.canaries and width > len(kinds):
            count = min(_MOST_CANARIES, max(1, width // _CANARY_EVERY), width - len(kinds))
            for place in rng.sample(range(len(kinds), width), count):
                specs[place] = canary_spec(scope, specs[place] if rng.getrandbits(1) else None)
        if shape.burst or width == 1:
            return tuple(specs)
        spread_s = self._runner.latency.wave_s((scope.small,)) * rng.uniform(*_SPREAD)
        starts = [0.0, *sorted(round(rng.uniform(0, spread_s), 3) for _ in specs[1:])]
        if rng.getrandbits(1):  # in twos, so that neighbours also arrive at the same moment
            starts = [start for start in starts[::2] for _ in range(2)]
        return tuple(replace(spec, at=at) for spec, at in zip(specs, starts, strict=False))


def _pair(one: str, other: str) -> Pair:
    return min(one, other), max(one, other)


def _is_required(feature: Feature) -> bool:
    return any(other.requires == feature.name for other in FEATURES)
