"""Fields that tell the sampler what to do. A batch must keep each request's apart."""

from collections.abc import Callable, Iterator
from typing import Any

from loadgen.model.recipe import Touch
from loadgen.model.request import Request
from loadgen.protocols.bodies import fields_in
from loadgen.protocols.encode import encode
from loadgen.workload.features.feature import Draft, Feature, Scope, Variant

# Most requests have it, so that luck explains no wrong answer. It does not count as trying `sampling`.
GREEDY = Touch("sampling", "temperature", "0")
_INPUTS = (2, 8)


def _is_input(scope: Scope, name: str, value: Any) -> bool:
    """A model that declares its inputs ignores any other field, which would then test nothing."""
    dialect = scope.endpoint.dialect
    request = encode(Request(index=0, params={name: value}), dialect)
    return not dialect.inputs or fields_in(request.body) <= dialect.inputs.keys()


def _fields(**values: list[Any]) -> Callable[[Scope], Iterator[Variant]]:
    def variants(scope: Scope) -> Iterator[Variant]:
        for name, listed in values.items():
            if name not in scope.fixed and scope.takes(name) and _is_input(scope, name, listed[0]):
                yield from ((name, value) for value in listed)

    return variants


def _several(scope: Scope) -> Iterator[Variant]:
    """Embeddings have an answer for each input."""
    if batch_size := scope.endpoint.dialect.batch_size:
        return (("inputs", count) for count in sorted({*_INPUTS, batch_size} - {1}))
    return _fields(n=[2, 3, 4])(scope)


def _ask_several(draft: Draft, way: str, count: int) -> None:
    if way == "inputs":
        draft.inputs = count
    else:
        _set(draft, way, count)


def _set(draft: Draft, name: str, value: Any) -> None:
    if draft.scope.generates:  # embeddings are greedy as they are
        draft.params[name] = value


def _ask_logprobs(draft: Draft, way: str, rivals: int) -> None:
    for name, usual in draft.protocol.logprob_fields.items():
        draft.params[name] = True if usual is True else rivals


SAMPLING = Feature(
    "sampling",
    _fields(temperature=[0, 0.7, 1.4], top_p=[0.3, 0.95], top_k=[1, 40], min_p=[0.05, 0.3]),
    _set,
    combines=True,
)
PENALTIES = Feature(
    "penalties",
    # llama.cpp has its own name for the third.
    _fields(presence_penalty=[1.0], frequency_penalty=[0.5, 1.5], repetition_penalty=[1.2], repeat_penalty=[1.2]),
    _set,
    combines=True,
)
SEED = Feature("seed", _fields(seed=[7, 123456789]), _set)
# Low ids, which every vocabulary has.
LOGIT_BIAS = Feature("logit-bias", _fields(logit_bias=[{"100": 2}, {"90": -100, "110": -100}]), _set)
CHOICES = Feature("choices", _several, _ask_several)
LOGPROBS = Feature(
    "logprobs", lambda scope: [("logprobs", 1), ("logprobs", 5)] if scope.protocol.logprob_fields else [], _ask_logprobs
)
STOP = Feature(
    "stop",
    _fields(stop=[[" the"], ["\n", ".", " and"], ["THE END"]]),
    _set,
    ends_answer=True,
    excuses=("empty",),  # the answer may open with one
)
