"""Objects in cells, tables in one object, and the bodies of other APIs."""

import json

import pytest

from tests.test_data_sets import WHY, message, prompts, read, refusal


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"context": {"title": ["T"], "sentences": [["One.", "Two."]]}}, "T\nOne. Two.\n\nWhy?"),
        ({"context": {"contexts": ["One."], "labels": ["B"]}}, "One.\n\nWhy?"),
        ({"context": [{"title": "T", "text": "One."}]}, "T One.\n\nWhy?"),
        ({"options": {"A": "Red", "B": "Blue"}}, "Why?\n\nRed\nBlue"),
        ({"choices": {"text": ["Red", "Blue"], "label": ["A", "B"]}}, "Why?\n\nRed Blue"),
    ],
)
def test_an_object_gives_its_text(more, expected):
    assert prompts(read([{"question": "Why?"} | more])[0]) == [expected]


def test_what_gives_no_text_is_named():
    assert '"context" holds images' in refusal([{"question": "Why?", "context": {"bytes": "x", "path": "a.png"}}])
    assert 'not used: "history"' in read([{"question": "Why?", "history": [{"q": "a", "a": "b"}]}])[1]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "frame",
    [
        {"text": ["a", "b"], "output_tokens": [5, 6]},
        {"prompts": ["a", "b"], "output_tokens": [5, 6]},
        {"version": 1, "question": ["a", "b"], "output_tokens": [5, 6]},
        {"messages": [[message("user", "a")], [message("user", "b")]], "max_tokens": [5, 6]},
        {"prompt": {"0": "a", "1": "b"}, "output_tokens": {"0": 5, "1": 6}},
        {"prompt": {"x": "a", "y": "b"}, "output_tokens": {"x": 5, "y": 6}},
        {"0": {"prompt": "a", "output_tokens": 5}, "1": {"prompt": "b", "output_tokens": 6}},
        {"columns": ["prompt", "output_tokens"], "index": [0, 1], "data": [["a", 5], ["b", 6]]},
    ],
)
def test_a_table_in_one_object_gives_its_rows(frame, indent):
    requests, _ = read(json.dumps(frame, indent=indent))
    assert (prompts(requests), [request.output_tokens for request in requests]) == (["a", "b"], [5, 6])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [WHY, WHY]},
        {"input_ids": [1, 2, 3]},
        {"prompt": [1, 2, 3]},
        {"turns": ["a", "b"]},
        {"question": "Why?", "choices": ["a", "b"]},
        {"input_length": 600, "hash_ids": [1, 2]},
    ],
)
def test_a_sole_row_with_a_list_is_one_request(row):
    assert len(read([row])[0]) == 1


def test_lists_among_rows_are_joined_and_ragged_columns_refused():
    assert prompts(read([{"prompt": ["a", "b"]}] * 2)[0]) == ["a b", "a b"]
    assert '"text" and "label" differ in length' in refusal([{"text": ["a", "b"], "label": [0]}])


def test_turns_that_have_only_content():
    [request], _ = read([{"question_id": "a", "turns": [{"content": "Why?"}, {"content": "How?"}]}])
    assert (request.messages, [turn.text for turn in request.follow_ups]) == ([WHY], ["How?"])


def test_the_hint_for_unknown_turns_works():
    rows = [{"turns": [{"words": "Why?"}]}]
    assert "--column prompt=turns" in refusal(rows)
    assert prompts(read(rows, column="prompt=turns")[0]) == ["Why?"]


SCHEMA = {"type": "object"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
TEXT = {"type": "text", "text": "Why?"}
SHOWN = message("user", [TEXT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0"}}])


def exchange(call_id):
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    return [SHOWN, message("assistant", "", tool_calls=[call]), message("tool", "Done", tool_call_id=call_id)]


ANTHROPIC = [
    message(
        "user", [TEXT, {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0"}}]
    ),
    message(
        "assistant",
        [{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", "id": "t", "name": "f", "input": {"a": 1}}],
    ),
    message("user", [{"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "Done"}]}]),
]
OLLAMA = [
    message("user", "Why?", images=["iVBORw0"]),
    message("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": {"a": 1}}}]),
    message("tool", "Done", tool_name="f"),
]
OWN_TOOLS = [{"name": "f", "input_schema": SCHEMA}]
BODIES = {
    "anthropic": (
        {"messages": ANTHROPIC, "tools": OWN_TOOLS, "tool_choice": {"type": "any"}, "stop_sequences": ["END"]},
        exchange("t"),
        {"tools": TOOLS, "tool_choice": "required", "stop": ["END"]},
    ),
    "a named tool": (
        {"messages": [WHY], "tools": OWN_TOOLS, "tool_choice": {"type": "tool", "name": "f"}},
        [WHY],
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
    ),
    "an anthropic example": (
        {"id": 1, "messages": [*ANTHROPIC, message("assistant", "So.")], "tools": OWN_TOOLS},
        exchange("t"),
        {"tools": TOOLS},
    ),
    "ollama's chat": (
        {"messages": OLLAMA, "format": SCHEMA, "options": {"num_predict": -2, "top_k": 3}},
        exchange("call00001"),
        {"response_format": FORMAT, "top_k": 3},
    ),
    "ollama's generate": (
        {"model": "m", "prompt": "Why?", "images": ["iVBORw0"], "format": "json", "stream": False},
        [SHOWN],
        {"response_format": {"type": "json_object"}},
    ),
    "llama.cpp": (
        {"prompt": "Why?", "n_predict": 5, "json_schema": SCHEMA, "n_probs": 3},
        [WHY],
        {"response_format": FORMAT, "logprobs": True, "top_logprobs": 3},
    ),
    "chat": (
        {"messages": exchange("t"), "tools": TOOLS, "tool_choice": "auto"},
        exchange("t"),
        {"tools": TOOLS, "tool_choice": "auto"},
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_body_is_rebuilt_in_the_terms_of_chat(name):
    body, messages, params = BODIES[name]
    [request], _ = read([body])
    assert (request.messages, request.params) == (messages, params)


def test_what_chat_has_no_word_for_is_named():
    search = {"type": "web_search_20250305", "name": "web_search"}
    [request], said = read([{"custom_id": "1", "params": {"messages": [WHY], "tools": [search]}}])
    assert request.params == {}
    assert 'not used: "params.tools.web_search"' in said
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBER"}}
    assert "'document'" in refusal([{"messages": [message("user", [pdf])], "max_tokens": 5}])
