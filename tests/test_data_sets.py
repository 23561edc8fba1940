"""Public data sets and traces: which columns and units are used, and that the user is told."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import loadgen
from loadgen.commands.profiles import preview_of
from loadgen.commands.replay import REPLAY
from loadgen.config.parse import parse_values
from loadgen.model.endpoint import Calibration
from loadgen.model.request import BLOCK, Request
from loadgen.session.workloads import asked_workload
from loadgen.workload.data.source import DataSource
from tests.support import cli, records, text_of


def write(content, name="data"):
    if not isinstance(content, str):
        content = "".join(json.dumps(row) + "\n" for row in content)
    Path(name).write_text(content)
    return name


def read_file(name, **options):
    """The requests, and what the user is told of them."""
    workload = asked_workload(parse_values({"url": "", "data": name, **options}))
    items = DataSource(workload.file, 0, Calibration(), once=True).requests(BLOCK)
    return [item for item in items if isinstance(item, Request)], "\n".join(workload.notices)


def read(content, name="data", **options):
    return read_file(write(content, name), **options)


def refusal(content, name="data", **options):
    with pytest.raises(loadgen.UsageError) as raised:
        read(content, name, **options)
    return str(raised.value)


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def prompts(requests):
    return [request.messages[-1]["content"] for request in requests]


WHY = message("user", "Why?")
ANSWER = message("assistant", "one two three")
RULES = message("system", "Be brief.")
ROWS = {
    "alpaca": (
        {"instruction": "Add.", "input": "1 2", "output": "3", "text": "Add. 1 2 ### 3"},
        [message("user", "Add.\n\n1 2")],
        1,
    ),
    "alpaca with a model": ({"instruction": "Why?", "input": "", "model": "m", "temperature": 1}, [WHY], 128),
    "dolly": ({"instruction": "Who?", "context": "Ann.", "response": "a b"}, [message("user", "Who?\n\nAnn.")], 2),
    "squad": ({"question": "Who?", "context": "Ann.", "answers": ["Ann"]}, [message("user", "Ann.\n\nWho?")], 128),
    "mmlu": ({"question": "Who?", "choices": ["A", "B"], "answer": 0}, [message("user", "Who?\n\nA\nB")], 128),
    "orca": ({"system_prompt": "Be brief.", "question": "Why?", "response": "one two"}, [RULES, WHY], 2),
    "flan": ({"inputs": "Why?", "targets": "No"}, [WHY], 128),
    "input and label": ({"input": "Why?", "output": 0}, [WHY], 1),
    "history": ({"instruction": "Why?", "history": [["Why?", "one two three"]]}, [WHY, ANSWER, WHY], 128),
    "fine-tuning": ({"id": 1, "label": True, "messages": [WHY, ANSWER | {"weight": 1}]}, [WHY], 3),
    "generated": ({"model": "m", "temperature": 0.7, "messages": [RULES, WHY, ANSWER]}, [RULES, WHY], 3),
    "unanswered": ({"id": 1, "messages": [WHY]}, [WHY], 128),
    "wildchat": ({"model": "m", "conversation": [WHY | {"country": "Peru"}, ANSWER]}, [WHY], 3),
    "preferences": ({"prompt": [WHY], "chosen": [WHY, ANSWER], "rejected": [WHY]}, [WHY], 3),
    "prompt and labels": ({"prompt": "Why?", "model": "m", "category": "x"}, [WHY], 128),
    "prompt and text": ({"prompt": "Why?", "text": "Why? Because."}, [WHY], 128),
    "a log": ({"request": {"messages": [WHY], "max_tokens": 7}, "status": 200}, [WHY], 7),
    "labelled body": ({"id": 4, "difficulty": "x", "messages": [WHY], "max_tokens": 7}, [WHY], 7),
    "begun answer": ({"messages": [WHY, ANSWER], "max_tokens": 7}, [WHY, ANSWER], 7),
    "anthropic": ({"custom_id": "1", "params": {"system": "Be brief.", "messages": [WHY]}}, [RULES, WHY], None),
    "responses": (
        {"model": "m", "instructions": "Be brief.", "input": "Why?", "max_output_tokens": 7},
        [RULES, WHY],
        7,
    ),
    "ollama": ({"prompt": "Why?", "system": "Be brief.", "options": {"num_predict": 7}}, [RULES, WHY], 7),
    "embeddings": ({"model": "m", "input": ["Why?"], "encoding_format": "float"}, [WHY], 128),
    "batch embeddings": ({"url": "/v1/embeddings", "body": {"input": "Why?", "dimensions": 8}}, [WHY], 128),
    "perf_analyzer": ({"data": [{"text_input": ["Why?"], "max_tokens": [7], "stream": [True]}]}, [WHY], 7),
    "viewer": ({"rows": [{"row_idx": 0, "row": {"question": "Why?"}}]}, [WHY], 128),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_gives_its_prompt_and_no_label(name):
    row, messages, output = ROWS[name]
    [request], _ = read([row])
    assert (request.messages, request.output_tokens, request.params) == (messages, output, {})


def test_a_servers_own_field_is_sent_and_both_are_said():
    [request], said = read([{"id": 1, "prompt": "Why?", "max_tokens": 7, "top_k": 3, "mirostat": 2}])
    assert request.params == {"top_k": 3, "mirostat": 2}
    assert 'Sent along from the rows: "top_k", "mirostat".' in said
    assert 'not used: "id"' in said


def test_calls_and_their_results_are_kept():
    items = [
        message("user", [{"type": "input_text", "text": "Why?"}]),
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "a b c"},
    ]
    tool = {"type": "function", "name": "look", "parameters": {}}
    [request], _ = read([{"url": "/v1/responses", "body": {"input": items, "tools": [tool]}}])
    question, call, result = request.messages
    assert (question, result) == (WHY, message("tool", "a b c", tool_call_id="c"))
    assert call["tool_calls"][0]["function"] == {"name": "look", "arguments": "{}"}
    assert request.params == {"tools": [{"type": "function", "function": {"name": "look", "parameters": {}}}]}
    assert request.input_tokens >= 8


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('Kind,Question,Best Answer\nSum,"Red, or blue?",Red\n#2,Why?,No\n', ["Red, or blue?", "Why?"]),
        ("Our export\n\nquestion\n# Why?\nTotal\n", ["# Why?", "Total"]),
        ("Details,,Values\nid,prompt,output_tokens\n1,Why?,4\nID,Prompt,Output Tokens\n2,How?,5\n", ["Why?", "How?"]),
        ("Id, question, level\n1, Why?, easy\n", ["Why?"]),
        ('prompt\tosl\n"Hi" she said\t4\n"Why?" \t5\n', ['"Hi" she said', "Why?"]),
        ('"id","prompt"\n"1","a 5" nail"\n"2","He said "hi", twice"\n', ['a 5" nail', 'He said "hi", twice']),
        ('prompt\n"hello, you",,\n', ["hello, you"]),
        ("id, query\n1, Why?\n2, How?\n", ["Why?", "How?"]),
        ("input,output\nTwo and two?,4\nSix,6\n", ["Two and two?", "Six"]),
        ("id,messages\n1,\"[{'role': 'user', 'content': 'Why?'}]\"\n", ["Why?"]),
        ("| id | prompt |\n|---|---|\n| 1 | Why? |\n", ["Why?"]),
    ],
)
def test_the_prompts_of_a_table(content, expected):
    assert prompts(read(content)[0]) == expected


@pytest.mark.parametrize(
    "lines",
    [
        ["Write a poem", "text", "Why?"],
        ["Question?", "Why?"],
        ["Text, please", "A poem, now"],
        ["Translate this, text, please", "Why?", "Say it again"],
        ["Why?", "Compare image, text, audio", "Red, green, blue"],
        ["Hello, world", "Goodbye, world"],
        ["What is 1,000 + 1", "What is 1,000 + 2"],
    ],
)
def test_a_prompt_is_no_header(lines):
    requests, said = read("\n".join(lines))
    assert prompts(requests) == lines
    assert "each line" in said


@pytest.mark.parametrize(
    ("content", "choices"),
    [
        ("Titel;Frage\nEins;Warum?\nZwei;Wie?\n", '"Titel", "Frage"'),
        ("kind,body\ntext,Hello\nquestion,Why?\n", '"kind", "body"'),
        ("question,query\nWhy?,SELECT 1\n", "--column prompt=question or --column prompt=query"),
        ([{"instruction": "Shorten.", "text": "Long."}], "--column prompt=instruction or --column prompt=text"),
        ([{"input_length": 5, "prompt_tokens": 6}], "--column input_tokens=prompt_tokens"),
        ("isl,osl,output_len\n5,6,7\n", "--column output_tokens=osl"),
    ],
)
@pytest.mark.parametrize("skip", [False, True])
def test_a_doubt_stops_with_the_choices(content, choices, skip):
    assert choices in refusal(content, skip_bad_rows=skip)


def test_a_body_with_no_content_is_skipped():
    assert prompts(read([{"messages": [message("user", text)], "max_tokens": 5} for text in (None, "a")])[0]) == ["a"]


def test_a_role_that_no_server_takes_is_named():
    assert "line 1: the role 'critic'" in refusal([{"id": 1, "messages": [message("critic", "Why?"), ANSWER]}])


def test_an_open_quote_does_not_swallow_the_rest():
    assert "line 3: a quote is opened" in refusal('prompt\nWhy?\n"How?\nWho?\n')
    assert "line 2: a quote is opened" in refusal('prompt\n"How?\nWho is "Ann"?\n')


def test_a_csv_with_no_header_is_not_sent_as_lines():
    assert "no header row" in refusal("Why is it blue?,Light\nWho wrote it?,Ann\n", "pairs.csv")


def test_columns_by_name():
    table = "Wann;问题;Kontext;Länge;Antwort\n0;Why?;Ann.;7;a b\n1;How?;Bo.;8;a b c\n"
    requests, said = read(table, column=["prompt=kontext+问题", "output_tokens=Antwort", "timestamp=Wann"])
    assert prompts(requests) == ["Ann.\n\nWhy?", "Bo.\n\nHow?"]
    assert [(request.at, request.output_tokens) for request in requests] == [(0, 2), (1, 3)]
    assert 'Prompt: "kontext" + "问题". Answer length: that of the answer in "Antwort".' in said
    logged = [{"prompt": "Why?", "usage": {"in": 20, "out": 5}}]
    [request], _ = read(logged, column={"input_tokens": "usage.in", "output_tokens": "usage.out"})
    assert (request.input_tokens, request.output_tokens) == (20, 5)


@pytest.mark.parametrize(
    ("content", "column", "said"),
    [
        ("id,prompt\n1,Why?\n", "prompt=promt", 'no column "promt".\nIt has "id", "prompt".'),
        ("Why?\n", "prompt=a", "has no columns"),
        ("a,b\n1,2\n", ["prompt=a", "prompt=b"], "given twice"),
        ("a,b\n1,2\n", ["prompt=a", "input_tokens=b"], "not both"),
    ],
)
def test_a_wrong_column_is_refused(content, column, said):
    assert said in refusal(content, column=column)


def test_a_column_needs_a_file():
    with pytest.raises(loadgen.UsageError, match="--column says how to read a data file"):
        preview_of("mixed-length", 0, column=["prompt=a"])


def trace(key, stamps, table=False, **more):
    rows = [{key: stamp, "input_length": 9, "output_length": 2, **more} for stamp in stamps]
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    return "\n".join(",".join(map(str, line)) for line in lines) if table else rows


@pytest.mark.parametrize(
    ("content", "unit"),
    [
        (trace("timestamp", [0.0, 0.731, 4.0]), "in seconds"),
        (trace("timestamp", [61.25, 62.5, 65.25], hash_ids=[1]), "in seconds"),
        (trace("timestamp", [0, 1, 4], parent_chat_id=-1), "in seconds"),
        (trace("timestamp", [0, 1000.5, 4000]), "in milliseconds"),
        (trace("timestamp", [1_700_000_000 + at for at in (0, 1, 4)]), "in seconds"),
        (trace("ts", [(1_700_000_000 + at) * 10**9 for at in (0, 1, 4)]), "in nanoseconds"),
        (trace("timestamp_us", [0, 10, 4_000_000]), "in microseconds"),
        (trace("Time (ms)", [0, 10, 4000], table=True), "in milliseconds"),
        (trace("arrived_at", [29_999, 30_001, 30_003], table=True), "in seconds"),
        (trace("delay", [0, 1.5, 2.5]), "in seconds"),
        (trace("created_at", [f"2024-05-01T00:00:0{at}Z" for at in (0, 1, 4)]), "as dates"),
    ],
)
def test_a_unit_is_inferred_and_said(content, unit):
    requests, said = read(content)
    assert requests[-1].at == pytest.approx(4)
    assert unit in said


@pytest.mark.parametrize(
    ("content", "asked"),
    [
        (trace("timestamp", [0, 1, 4]), "--time-unit"),
        (trace("timestamp", [0, 1000, 4000], table=True), "--time-unit"),
        (trace("timestamp", [0, 10**6, 4 * 10**6]), "--time-unit"),
        (trace("start_time", [0.5, 1.5], created_at=7), "--column timestamp=created_at"),
    ],
)
def test_unclear_times_stop_only_a_replay(content, asked):
    requests, said = read(content)
    assert requests
    assert asked in said
    assert "over" not in preview_of("data", 0)[0]
    with pytest.raises(loadgen.UsageError) as raised:
        REPLAY.prepare(parse_values({"url": "", "source": "data"}))
    assert asked in raised.value.hint


def test_a_column_of_other_times_does_no_harm():
    assert prompts(read("created_at,question\nlast week,Why?\n,How?\n")[0]) == ["Why?", "How?"]


def test_the_flags_reach_a_replay_its_record_and_a_replay_of_that(sim):
    server = sim()
    name = write("at,ask,note\n0,first one,x\n20,second one,y\n")
    flags = {"column": ["prompt=ask", "timestamp=at"], "time_unit": "ms", "output_tokens": 2}
    summary = loadgen.replay(name, server.url, **flags)
    first, second = sorted(records(summary), key=lambda record: record["index"])
    assert second["intended_s"] - first["intended_s"] == pytest.approx(0.02, abs=1e-4)
    assert 'Times, which replay follows: "at", in milliseconds.' in summary.warnings
    assert shlex.join(["--column", "prompt=ask"]) in Path(summary.report).read_text()
    loadgen.replay(summary.run_dir, server.url)
    assert [text_of(row["body"]) for row in server.seen()].count("second one") == 2


def test_a_preview_takes_the_flags():
    name = write("at,n\n0,20\n4000,30\n")
    preview = cli(
        "profiles", name, "--column", "input_tokens=n", "--column", "timestamp=at", "--time-unit", "ms"
    ).stdout
    assert "over 4s" in preview
    assert 'sized by "n"' in preview


def write_parquet(columns):
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.table(columns), "data", row_group_size=2)
    return "data"


def test_parquet():
    import pyarrow

    chats = [[WHY | {"name": None}, ANSWER | {"name": "bot"}], None, [RULES, WHY]]
    stamps = pyarrow.array([1, 10**9, 4 * 10**9 + 1], pyarrow.timestamp("ns", "Europe/Oslo"))
    name = write_parquet({"timestamp": stamps, "messages": chats, "blob": [b"\xff"] * 3})
    requests, said = read_file(name)
    assert [(r.at, r.messages, r.output_tokens) for r in requests] == [(0, [WHY], 3), (4, [RULES, WHY], 128)]
    assert "Read as Parquet" in said
    assert preview_of(name, 0)[0].startswith("2 requests")


def test_parquet_that_cannot_be_read(monkeypatch):
    path = Path(write_parquet({"prompt": ["Why?"]}))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(loadgen.UsageError, match="cannot be read as Parquet"):
        read_file("data")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(loadgen.UsageError, match=r"loadgen\[parquet\]"):
        read_file("data")


KEYS = st.sampled_from(
    [
        *("prompt", "messages", "conversations", "input", "output", "instruction", "turns", "body", "url"),
        *("timestamp", "delay", "role", "content", "from", "max_tokens", "tools", "history", "system", "model"),
        *("type", "input_length", "hash_ids", "text_input", "parameters"),
    ]
)
LEAVES = st.sampled_from(
    [None, True, 0, -1, 7, 1.5, 1e308, float("nan"), "", "user", "assistant", "[{", "/v1/responses"]
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=5
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_any_row_gives_a_message_or_a_request(row):
    try:
        assert all(request.messages for request in read([row])[0])
    except loadgen.UsageError as error:
        assert "data" in error.message


def test_a_column_that_the_input_holds_whole_is_sent_once():
    system = "You answer in as few words as you can."
    question = "Which river runs through Vienna?"
    whole = f"[INST] <<SYS>> {system} <</SYS>> {question} [/INST]"
    requests, told = read([{"system_prompt": system, "question": question, "input": whole, "output": "The Danube."}])
    assert requests[0].messages == [message("user", whole)]
    assert "question" in told.partition("not used")[2]


def test_a_short_instruction_stays_though_its_input_has_the_same_words():
    requests, _ = read([{"instruction": "Translate", "input": "Translate is a verb.", "output": "Oui."}])
    assert requests[0].messages == [message("user", "Translate\n\nTranslate is a verb.")]


@pytest.mark.parametrize("column", ["question", "context"])
@pytest.mark.parametrize("text", ["What is 2+2?", "哪条河流经维也纳", "Which\xa0river is it?\n"])
def test_short_and_untrimmed_texts_are_sent_once_too(column, text):
    whole = f"Q: {' '.join(text.split())} A:"
    assert read([{column: text, "input": whole}])[0][0].messages == [message("user", whole)]


def test_a_column_that_some_row_uses_is_not_called_unused():
    task = "Name the river of this city."
    _, told = read([{"instruction": task, "input": f"{task} Vienna"}, {"instruction": task, "input": "Paris"}])
    assert "not used" not in told


@pytest.mark.parametrize(
    ("written", "prompt"),
    [
        ("Name three rivers, please,  in Peru", "Name three rivers, please,  in Peru"),
        ('"Red, or ""blue""?"', 'Red, or "blue"?'),
        ('"Two\nlines"', "Two\nlines"),
        ('"Hi" is short, "Hello"', '"Hi" is short, "Hello"'),
    ],
)
def test_a_table_of_one_column_keeps_its_prompts_as_written(written, prompt):
    assert prompts(read(f"prompt\n{written}\nWhy?\n")[0]) == [prompt, "Why?"]


@pytest.mark.parametrize("tag", ["#python", "# 1", "#N/A", "#", "```", "---"])
def test_a_whole_row_is_data_however_it_begins(tag):
    assert prompts(read(f"tag,prompt\n{tag},Why?\nplain,How?\n")[0]) == ["Why?", "How?"]
    assert len(read(f"tag,input_tokens,output_tokens\n{tag},10,4\n")[0]) == 1


def test_comments_and_totals_in_a_table_are_left_out_and_reported():
    requests, said = read("id,prompt\n1,Why?\n#later\n# by Ann, in May\n2,How?\nTotal,\n")
    assert prompts(requests) == ["Why?", "How?"]
    assert "3 lines, from line 3 on" in said


def test_a_lone_column_of_numbers_may_have_comments_and_totals_too():
    requests, said = read("input_tokens\n# note\n100\n200\nTotal\n")
    assert (len(requests), "2 lines, from line 2 on" in said) == (2, True)


def times_table(delimiter, *times):
    return "".join(f'"{time}"{delimiter}{length}\n' for time, length in [("Time (s)", "isl"), *((t, 9) for t in times)])


@pytest.mark.parametrize(
    ("delimiter", "times", "span"),
    [
        (";", ["0,250", "1,250", "2,500"], 2.25),
        (";", ["1,250", "2,500"], 1.25),
        (",", ["1,250", "2,5"], 1.25),
        ("\t", ["999,750", "1.001,250"], 1.5),
        (";", ["0.250", "1.250"], 1),
        (",", ["1,250", "2,500"], 1250),
        (";", ["750", "1,250"], 500),
        ("\t", ["1,250", "1,251.5"], 1.5),
    ],
)
def test_the_decimal_mark_is_decided_for_the_whole_column(delimiter, times, span):
    requests, said = read(times_table(delimiter, *times))
    assert requests[-1].at == pytest.approx(span)
    assert "which replay follows" in said


@pytest.mark.parametrize("table", [times_table("\t", "1,250", "2,500"), times_table(";", "1.250", "2.500")])
def test_a_mark_that_could_be_either_needs_the_flag(table):
    assert "could mark a fraction or thousands" in read(table)[1]
    with pytest.raises(loadgen.UsageError, match="--time-unit"):
        REPLAY.prepare(parse_values({"url": "", "source": "data"}))
    assert read(table, time_unit="s")[0][-1].at == 1.25


CHATS = [[RULES, WHY], [WHY, ANSWER, message("user", "How?")]]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (json.dumps(CHATS), CHATS),
        (json.dumps(CHATS, indent=2, sort_keys=True), CHATS),
        (json.dumps({"data": CHATS}), CHATS),
        (CHATS, CHATS),
        (json.dumps([[WHY, WHY], [WHY]]), [[WHY, WHY], [WHY]]),
        (json.dumps(CHATS[1], indent=2), CHATS[1:]),
        (json.dumps([WHY, WHY]), [[WHY], [WHY]]),
    ],
    ids=["one line", "indented", "wrapped", "jsonl", "only questions", "one conversation", "a list of questions"],
)
def test_a_list_of_messages_is_a_conversation(content, expected):
    assert [request.messages for request in read(content)[0]] == expected


def test_nested_arrays_are_never_sent_as_text():
    assert "not a JSON object" in refusal('[["a", "b"], ["c"]]')
    assert prompts(read("[[Paris]] is a link\n[INST] Why?")[0]) == ["[[Paris]] is a link", "[INST] Why?"]


def test_a_guessed_encoding_is_named():
    Path("data").write_bytes("Où est la gare ?".encode("cp1252"))
    assert "Windows-1252 is a guess" in read_file("data")[1]
