"""Edits the requests of a hunt. They are specs: lengths and features, which get new words each time they are sent."""

from collections.abc import Collection, Hashable, Iterable

from msgspec.structs import replace

from loadgen.model.spec import RequestSpec
from loadgen.reduce.case import Case, Edit, Editor, Feature, requests_in
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.lengths import BLOCK_EDGE
from loadgen.workload.features.table import draft_of, filter_features, kind_of, variants_of, with_feature_values

_LONGEST_SEQUENCE = 40  # more requests take too long to send one at a time


class SpecEditor(Editor[RequestSpec]):
    """Edits request specs. The features in `keep` stay, whether the failure needs them or not."""

    precision = 1.1

    def __init__(self, scope: Scope, keep: Collection[Feature] = ()) -> None:
        self._scope = scope
        self._keep = set(keep)

    def tidy(self, waves: Iterable[Iterable[RequestSpec]]) -> Case[RequestSpec]:
        return tuple(
            tuple(replace(spec, at=round(spec.at - wave[0].at, 3)) for spec in wave)
            for wave in map(tuple, waves)
            if wave
        )

    def key(self, case: Case[RequestSpec]) -> Hashable:
        return tuple(tuple(map(self._as_sent, wave)) for wave in case)

    def _as_sent(self, spec: RequestSpec) -> RequestSpec:
        """A feature may set a length, and then the length in the spec makes no difference."""
        draft = draft_of(spec, self._scope)
        return replace(spec, prompt=draft.prompt, answer=draft.answer)

    def kind(self, request: RequestSpec) -> Hashable:
        return kind_of(request)

    def prompt_tokens(self, request: RequestSpec) -> int:
        return request.prompt

    def answer_tokens(self, request: RequestSpec) -> int:
        return request.answer

    def small_prompt(self, request: RequestSpec) -> int:
        return self._scope.small.prompt

    def small_answer(self, request: RequestSpec) -> int:
        return self._scope.small.answer

    def with_prompt(self, request: RequestSpec, tokens: int) -> RequestSpec:
        return replace(request, prompt=tokens)

    def with_answer(self, request: RequestSpec, tokens: int) -> RequestSpec:
        """A request with a small limit no longer asks for a one-word answer, which would hardly overlap another."""
        return replace(request, answer=tokens, brief=request.brief and tokens > self._scope.small.answer)

    def features(self, request: RequestSpec) -> list[Feature]:
        return sorted(variants_of(request) - self._keep)

    def without(self, request: RequestSpec, features: Collection[Feature]) -> RequestSpec:
        return filter_features(request, lambda value: (value.feature, value.variant) not in features)

    def alternatives(self, request: RequestSpec) -> list[Edit[RequestSpec]]:
        """An image or an earlier turn may be needed only for the tokens that it adds, so try a longer prompt."""
        draft = draft_of(request, self._scope)
        edits = []
        for feature in self.features(request):
            simpler = self.without(request, {feature})
            left = draft_of(simpler, self._scope)
            if left.tokens < draft.tokens:
                edits.append(_into(replace(simpler, prompt=draft.prompt + draft.extra - left.extra)))
        return edits + self.on_block_edges(request)

    def on_block_edges(self, request: RequestSpec) -> list[Edit[RequestSpec]]:
        """Return edits that put the prompt on the edge of a cache block, in place of features that may do so."""
        countable = filter_features(request, lambda value: value.feature not in BLOCK_EDGE.clashes)
        if countable == request:
            return []
        # This keeps the largest block size of each variant, which is a multiple of the smaller ones.
        edges = {value.variant: value for value in BLOCK_EDGE.feature_values(self._scope)}
        return [_into(with_feature_values(countable, [edge])) for edge in edges.values()]

    def without_delay(self, request: RequestSpec) -> RequestSpec:
        return kind_of(request)

    def one_at_a_time(self, case: Case[RequestSpec]) -> Case[RequestSpec]:
        specs = requests_in(case)
        return case if len(specs) > _LONGEST_SEQUENCE else tuple((spec,) for spec in specs)


def _into(new: RequestSpec) -> Edit[RequestSpec]:
    """Return an edit that replaces a request with `new`, and keeps its start time."""
    return lambda spec: replace(new, at=spec.at)
