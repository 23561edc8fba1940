"""A user's own body, with some of its fields changed."""

import json

import pytest

from loadgen.errors import UsageError
from loadgen.model.endpoint import Dialect
from loadgen.workload.body import body_request, with_params

CHAT = {"model": "m", "messages": [{"role": "user", "content": "é \ud83d"}], "max_tokens": 9, "top_k": 1}
VLLM_BACKEND = Dialect(api="triton", inputs={"text_input": True, "sampling_parameters": False, "image": False})
LLM_API = Dialect(api="triton", inputs={"text_input": True, "sampling_param_top_k": False})


def request_of(fields):
    return body_request(json.dumps(fields, indent=3).encode(), fields)


@pytest.mark.parametrize(
    ("fields", "params", "dialect", "expected"),
    [
        (CHAT, {"top_k": True, "seed": 3}, None, CHAT | {"top_k": True, "seed": 3}),
        ({"prompt": "a", "n": 2}, {"n": None, "max_tokens": 4}, None, {"prompt": "a", "max_tokens": 4}),
        (
            {"text_input": "a", "parameters": {"top_k": 1, "seed": 1}},
            {"top_k": 2, "seed": None, "top_p": 0.5, "stream": True},
            VLLM_BACKEND,
            {"text_input": "a", "parameters": {"top_k": 2, "top_p": 0.5}, "stream": True},
        ),
        (
            {"text_input": "a", "sampling_parameters": '{"top_k":1}'},
            {"max_tokens": 256, "image": "x"},
            VLLM_BACKEND,
            {"text_input": "a", "sampling_parameters": '{"top_k": 1, "max_tokens": 256}', "image": "x"},
        ),
        (
            {"text_input": "a", "sampling_param_top_k": 1},
            {"top_k": 2},
            LLM_API,
            {"text_input": "a", "sampling_param_top_k": 2},
        ),
        (
            {"prompt": "a", "format": {"type": "array"}, "options": {"num_predict": 3, "top_k": 1}},
            {"max_tokens": None, "seed": 2, "think": False, "response_format": {"type": "json_object"}},
            Dialect(api="ollama", root="/api/generate"),
            {"prompt": "a", "format": {"type": "object"}, "options": {"top_k": 1, "seed": 2}, "think": False},
        ),
        ({"input": "a"}, {"max_tokens": 5}, Dialect(api="responses"), {"input": "a", "max_output_tokens": 5}),
    ],
)
def test_a_field_goes_where_the_body_or_its_protocol_keeps_it(fields, params, dialect, expected):
    changed = with_params(request_of(fields), params, dialect)
    assert json.dumps(json.loads(changed.body)) == json.dumps(expected)
    assert with_params(changed, params, dialect) is changed


@pytest.mark.parametrize("params", [{}, {"top_k": 1}, {"seed": None}])
def test_with_nothing_to_change_the_bytes_stay(params):
    request = request_of(CHAT)
    assert with_params(request, params).body == request.body


def test_the_request_says_what_its_new_body_asks_for():
    forced = with_params(request_of(CHAT), {"stream": True, "max_tokens": 50, "ignore_eos": True})
    assert (forced.stream, forced.output_tokens, forced.forced) == (True, 50, True)
    free = with_params(forced, {"stream": None, "max_tokens": None, "stop": ["a"]})
    assert (free.stream, free.output_tokens, free.forced) == (False, None, False)
    assert with_params(request_of({"prompt": "a"}), {"prompt": "a b c"}).input_tokens == 3


OLLAMA = Dialect(api="ollama", root="/api/chat")


@pytest.mark.parametrize(
    ("fields", "params", "dialect", "expected"),
    [
        ({"max_completion_tokens": 5}, {"max_tokens": 9}, None, {"max_completion_tokens": 9}),
        ({"max_tokens": 5}, {"max_completion_tokens": 9}, None, {"max_tokens": 9}),
        ({"max_completion_tokens": 5}, {"max_tokens": None}, None, {}),
        ({"n_predict": 5, "max_tokens": 5}, {"max_tokens": 9}, None, {"n_predict": 9, "max_tokens": 9}),
        ({"max_tokens": 5}, {"max_completion_tokens": 9, "max_tokens": None}, None, {"max_completion_tokens": 9}),
        (
            {"parameters": {"max_new_tokens": 5}},
            {"max_tokens": 9},
            Dialect(api="raw"),
            {"parameters": {"max_new_tokens": 9}},
        ),
        ({"max_tokens": 5}, {"num_predict": 9}, OLLAMA, {"max_tokens": 9, "options": {"num_predict": 9}}),
        ({"options": {"num_ctx": 1, "a": 2}}, {"options.num_ctx": 8}, OLLAMA, {"options": {"num_ctx": 8, "a": 2}}),
        ({}, {"reasoning.effort": "low", "a.b": None}, None, {"reasoning": {"effort": "low"}}),
        ({"a": [{"b": 1, "c": 2}]}, {"a.0.b": None}, None, {"a": [{"c": 2}]}),
        ({"a.b": 1}, {"a.b": 2}, None, {"a.b": 2}),
        ({"sampling_parameters": "{}"}, {"sampling_parameters.n": 2}, None, {"sampling_parameters": '{"n": 2}'}),
    ],
)
def test_a_limit_by_any_name_and_a_field_inside_another(fields, params, dialect, expected):
    prompt = {"messages": CHAT["messages"]}
    assert json.loads(with_params(request_of(prompt | fields), params, dialect).body) == prompt | expected


@pytest.mark.parametrize("name", ["model.size", "messages.content", "messages.1", "seed."])
def test_a_dot_that_leads_nowhere_is_refused(name):
    with pytest.raises(UsageError, match=f"{name.partition('.')[0]} has no place for"):
        with_params(request_of(CHAT), {name: 1})
