"""A user's own body, with some of its fields changed."""

import json

import pytest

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
