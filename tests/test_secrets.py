"""Secrets reach no file, requests stay exact, and the commands that are printed in their place run."""

import html
import json
import os
import re
import subprocess
from base64 import b64encode
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from typer.testing import CliRunner

import loadgen
from loadgen.cli import output
from loadgen.cli.main import build_app
from loadgen.config.parse import parse_options, parse_values
from loadgen.config.secrets import screen_settings
from loadgen.masking import Private, Redactor
from loadgen.model.run import Run
from loadgen.report.commandline import script_line
from loadgen.store.folder import scrubbed
from tests.support import TINY, managed, text_of


def screened(**options):
    return screen_settings(parse_values({"url": "h"} | options))


@pytest.mark.parametrize("secret", ["Zq7xMadeUp91kT", "swordfishing"])
@pytest.mark.parametrize(
    "command",
    [
        "sh -c 'HF_TOKEN=% vllm serve m'",
        """ssh box "bash -lc 'vllm serve m --api-key %'" """,
        "curl -H 'Authorization: Bearer %' http://h/restart",
        "curl -H 'X-Unheard-Of: %' http://h/restart",
        "curl -u me:% http://h/restart",
        "curl -b 'a=1; b=%' 'http://h/restart?what=%'",
        "litellm --db postgresql://me:%@db:5432/x",
        "vllm serve m --api-key first-key % --port 1",
        "vllm serve m --api-key=first-key,%",
        """serve --config '{"a": [{"whatever": "%"}], "n": 1}'""",
        "docker run -e UNHEARD_OF=% image",
        "docker run --env=DB_PASS=% image",
        "./start.sh %",
        "serve --unheard-of %",
        "mysql -p%",
        "docker exec llm '/opt/serve --api-key %'",
        "serve --config a=1,token=%",
        "serve --dsn me:%@db/x",
        "docker run image -api-key %",
        """python -c 'serve(key="%")'""",
        "serve --password 'two % three'",
        "serve --login admin/%",
        "serve --unheard-of admin/%",
        "./start %",
        "sudo unheard-of %",
        "docker run image %",
        "sshpass -p % ssh box",
        "curl -X POST https://hooks.example/services/%",
    ],
)
def test_a_secret_anywhere_in_a_command_is_hidden_there_and_in_the_log(command, secret):
    found = screened(server_cmd=command.replace("%", secret))
    assert secret not in found.shown["server_cmd"]
    assert found.shown["server_cmd"].split()[0] == command.split()[0]
    assert secret not in Redactor(found.secrets)(f"got {secret}.")


@pytest.mark.parametrize(
    "command",
    [
        "CUDA_VISIBLE_DEVICES=0,1 vllm serve meta-llama/Llama-3.1-8B-Instruct --dtype bfloat16 --max-model-len 8k",
        "python3 -m sglang.launch_server --model-path Qwen/Qwen2.5-7B --host 0.0.0.0 --tool-call-parser hermes",
        "llama-server -m SmolLM2-135M-Q4_K_M.gguf -c 2048 -np 2 -ctk q8_0 --api-key $KEY > server.log 2>&1",
        "docker run --rm --gpus all -p 8000:8000 -v ~/.cache:/root/.cache vllm/vllm-openai:v0.6.3 --max-token 4096",
        "sh -c 'cd /opt/llm && exec ./start.sh --port=8000'",
        """vllm serve gpt2 --rope-scaling '{"type":"yarn","factor":4.0}'""",
        "/usr/bin/python -P -m loadgen sim --port 20 --fault in-flight=2:exit --fault tokens=24000:exit",
        "loadgen sim --fault value=model+lora-b:exit --fault pair=900+64,chance=0.3:slow=2 --fault one-token:error",
        "docker run vllm/vllm-openai:v0.6.3+cu121",
        "ssh gpu1 sudo systemctl restart llm && kubectl rollout status deploy/llm",
        "VLLM_ATTENTION_BACKEND=FLASHINFER docker run --ipc=host vllm/vllm-openai",
        "OLLAMA_HOST=127.0.0.1:11434 ollama serve",
        "sudo systemctl restart llm; docker compose restart llm && kubectl rollout restart deploy/llm",
    ],
)
def test_a_command_with_no_secret_is_shown_whole(command):
    found = screened(restart_cmd=command)
    assert (found.shown["restart_cmd"], found.secrets) == (command, [])


@pytest.mark.parametrize(
    "command",
    [
        "loadgen sim --fault value=api_key+swordfish:exit",
        "loadgen sim --fault value=user+sk-swordfish:exit",
        "serve --unheard-of a+swordfish",
        "serve --unheard-of a/b+swordfish",
        "serve --model Zq7xMadeUp91kT+swordfish",
    ],
)
def test_a_plus_joins_only_names_that_stand_where_names_do(command):
    assert "swordfish" not in screened(server_cmd=command).shown["server_cmd"]


def test_a_command_that_cannot_be_split_is_hidden_whole():
    found = screened(server_cmd="serve --password 'two swordfishing")
    assert (found.shown["server_cmd"], Redactor(found.secrets)("got swordfishing")) == ("[redacted]", "got [redacted]")


@pytest.mark.parametrize(
    ("command", "value", "echo"),
    [
        ("serve --hf-token $VALUE", "hf_MadeUp", "args: hf_MadeUp"),
        ('serve --unheard-of "${VALUE:?}"', "sesame", "got sesame"),
        ("serve --password $VALUE", "4711", "got 4711"),
        ("sh -c 'serve $VALUE'", "--port 1 --api-key abc", "got abc"),
        ("serve --unheard-of sesame", "", "['--unheard-of', 'sesame']"),
        ("serve $VALUE", "$VALUE --api-key abc", "got abc"),
        ("serve --api-key 4711", "", "got 4711"),
        ("serve --hf-token 4711", "", "got 4711"),
        ("curl -u admin:sesame -b session=4711 h", "", "got sesame and 4711"),
        ("redis-cli -a 4711 flushall", "", "got 4711"),
        ("serve --host redis://:se/abc@h", "", "got se/abc"),
        ("docker run -e VALUE image", "sesame", "got sesame"),
        ("serve --unheard-of ${UNSET:-MadeUp42}", "", "got MadeUp42"),
        ('serve --api-key "$(cat key)"', "", "serve --api-key MadeUp42"),
        ("serve", "", "Using token hf_MadeUpMadeUpMadeUp"),
        ("serve --unheard-of sesame", "", "unheard_of='sesame'"),
        ("./start.sh sesame", "", "./start.sh sesame"),
        ("serve --login admin/sesame", "", "password sesame"),
        ("serve --hf-token $(cat token)", "", "{'hf_token': 'hf_MadeUpMadeUpMadeUp'}"),
        ("serve", "", "Namespace(api_key=['sk-MadeUpMadeUpMadeUp'])"),
    ],
)
def test_an_echo_of_a_commands_values_is_masked(monkeypatch, command, value, echo):
    monkeypatch.setenv("VALUE", value)
    masked = Redactor(screened(server_cmd=command).secrets)(echo)
    assert "[redacted]" in masked
    assert not re.search("MadeUp|sesame|4711|abc", masked)


def test_the_servers_own_words_stay_readable(monkeypatch):
    monkeypatch.setenv("MODEL", "meta-llama/Llama-3.1-8B")
    monkeypatch.setenv("CTX", "4096")
    command = "DISABLE_AUTH=1 serve --model $MODEL -c $CTX --max-token 512 --foo error --x $HOME/x -v $PWD:/x"
    said = f"error: meta-llama/Llama-3.1-8B takes 1 to 512 of 4096 tokens. Unexpected token: stack in {Path.home()}"
    monkeypatch.setenv("PWD", str(Path.cwd()))
    said += f" of {Path.cwd()}"
    assert Redactor(screened(server_cmd=command, api_key="x").secrets)(said) == said


def files_holding(text, folder="."):
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_variable_that_the_server_echoes_reaches_no_file(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_MadeUp")
    monkeypatch.setenv("DB_PASSWORD", "MadeUpToo")
    Path("start.sh").write_text('echo "$DB_PASSWORD"')
    server = managed("prompt=20:exit")
    server["server_cmd"] = f"sh start.sh; echo starting with $HF_TOKEN; exec {server['server_cmd']}"
    loadgen.run(**server, requests=1, input_tokens=30, output_tokens=4, out="run")
    assert "with [redacted]" in Path("run/incidents/001/server.log").read_text()
    assert files_holding("MadeUp") == []


@pytest.mark.parametrize(
    ("options", "secret"),
    [
        ({"param": {"access_key": "MadeUp"}}, "MadeUp"),
        ({"param": {"session_token": "MadeUp"}}, "MadeUp"),
        ({"param": {"pin": 90210471}}, "90210471"),
        ({"param": {"api_base": "https://me:MadeUp-1@h/v1?sig=MadeUp-2"}}, "MadeUp"),
        ({"param": {"extra_headers": {"X-Foo": "MadeUp-1"}}}, "MadeUp"),
        ({"param": {"api_key_2": "MadeUp-1", "authorization_header": "Bearer MadeUp-2"}}, "MadeUp"),
        ({"api_key": "Zq7"}, "Zq7 "),
        ({"body": {"messages": [{"role": "user", "content": "Hi"}], "api_key": "MadeUp-8"}}, "MadeUp"),
        ({"body": {"messages": [{"role": "user", "content": "Hi"}], "password": "Ma deUp"}}, "deUp"),
    ],
)
def test_a_short_or_oddly_named_key_is_sent_and_reaches_no_file(mock, options, secret):
    server = failing(mock, lambda call: f"{call.headers['Authorization']} is wrong in {call.raw.decode()}")
    loadgen.run(server.url, requests=1, out="run", **options, **({} if "body" in options else TINY))
    assert any(secret in f"{call.headers['Authorization']} {call.raw}" for call in server.calls)
    Path("run/report.html").write_text(re.sub(r"[\w+/]{99,}", "", Path("run/report.html").read_text()))  # base64
    assert files_holding(secret) == []
    assert all(json.loads(path.read_text()) for path in Path("run").rglob("*.json"))


def test_a_key_that_is_an_ordinary_word_spoils_no_stored_request():
    body = b'{"model": "ollama", "messages": [{"role": "user", "content": "ollama"}], "api_key": "%s"}'
    assert scrubbed(body % b"ollama", ["ollama"]) == body % b"[redacted]"
    assert Redactor(["ollama"]).in_value({"api": "ollama", "token": "ollama"}) == {
        "api": "ollama",
        "token": "[redacted]",
    }


def test_a_tool_call_with_an_argument_named_key_stays_exact():
    body = b'{"messages": [{"content": [{"type": "tool_use", "input": {"key": "invoices/2024/report.pdf"}}]}]}'
    assert scrubbed(body, ["MadeUp-12345"]) == body


def test_a_key_from_the_environment_is_masked_in_errors_too(mock, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "MadeUpByTheShell")
    loadgen.run(failing(mock, lambda _: "no MadeUpByTheShell").url, requests=1, restart_cmd="true", **TINY)
    assert files_holding("MadeUp") == []


def test_a_key_that_only_a_late_row_holds_is_masked_in_its_body():
    assert scrubbed(b'{"api_key": "sk-MadeUpMadeUpMadeUp"}', []) == b'{"api_key": "[redacted]"}'


PRIVATE = "Dear Doctor Quill,\nmy PIN: 4711\nthe results for Zo\u00eb Abernathy came back. " + "What next? " * 12


@pytest.mark.parametrize("spell", [str, repr, json.dumps, lambda text: text[:50]])
def test_shrink_leaves_a_prompt_that_it_replaced_in_no_file(mock, spell):
    def answer(call):
        prompt = text_of(call.body)
        with open("their.log", "a") as log:
            print("got", spell(prompt), file=log)
        call.reply(500, {"error": f"cannot embed {spell(prompt)}"}) if len(prompt.split()) > 20 else call.good()

    server = mock(answer, always=True)
    loadgen.run(server.url, data=[PRIVATE], output_tokens=4, server_log="their.log", out="run")
    assert loadgen.shrink("run", server.url, server_log="their.log", out="small").exit_code == 0
    assert not json.loads(Path("small/incidents/001/incident.json").read_text())["holds_user_prompts"]
    assert files_holding("Quill", "run")
    assert [files_holding(text, "small") for text in ("Quill", "PIN: 4711", "Abernathy")] == [[], [], []]


def test_a_rows_own_fields_are_private_in_preflights_sample_too(mock):
    server = mock(lambda call: call.reply(500, {}) if "user" in call.body else call.good(), always=True)
    row = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "user": "quill@example.org"}
    loadgen.run(server.url, data=[row], out="run")
    assert json.loads(Path("run/incidents/001/incident.json").read_text())["holds_user_prompts"]


@pytest.mark.parametrize("way", ["param", "body"])
def test_a_resumed_run_sends_its_real_key_or_is_refused(mock, way):
    server = mock()
    Path("body.json").write_text('{"messages": [{"role": "user", "content": "Hi"}], "access_key": "MadeUp"}')
    options = {"param": {"access_key": "MadeUp"}, **TINY} if way == "param" else {"body": "body.json"}
    loadgen.soak(server.url, requests=4, check_content=False, out="run", **options)
    events = Path("run/events.jsonl")
    events.write_text("".join(events.read_text().splitlines(keepends=True)[:-1]))  # as after a kill
    if way == "param":
        assert "${LOADGEN_PARAM_ACCESS_KEY:?}" in loadgen.read_run("run").next_command
        with pytest.raises(loadgen.UsageError, match="did not store its secret in access_key"):
            loadgen.soak(server.url, resume="run")
    server.calls.clear()
    assert loadgen.soak(server.url, resume="run", param=options.get("param")).passed
    assert {call.body.get("access_key") for call in server.calls} - {None} == {"MadeUp"}
    assert files_holding("MadeUp", "run") == []


def test_the_middle_of_a_long_private_prompt_is_masked_too():
    prompt = " ".join(f"word{number}" for number in range(9000))
    assert Redactor([Private(prompt)])(f"got {prompt!r} at 9") == "got [prompt] at 9"


def test_a_query_shows_only_what_is_known_to_be_safe():
    found = screened(url="h/v1?api-version=2024-10-21&jwt=made.up.jwt&odd=made-up-too&MadeUpBare==&n=2")
    assert found.shown["url"] == "h/v1?api-version=2024-10-21&jwt=[redacted]&odd=[redacted]&[redacted]&n=2"


KEY = 'made/up+key="1"&<2>'


@pytest.mark.parametrize(
    "echo",
    [
        json.dumps(KEY)[1:-1].replace("/", "\\/"),
        json.dumps(json.dumps(KEY).replace("/", "\\/"))[3:-3],
        "".join(f"\\u{ord(character):04X}" for character in KEY),
        quote(KEY),
        quote(quote_plus(KEY)).lower(),
        html.escape(KEY),
        b64encode(KEY.encode()).decode().rstrip("="),
        "made-up-cookie",
    ],
)
def test_a_secret_is_hidden_in_any_spelling(echo):
    redact = Redactor(screened(api_key=KEY, header="Cookie: theme=dark; sid=made-up-cookie").secrets)
    assert redact(f"bad {echo} in the dark") == "bad [redacted] in the dark"


def test_a_body_loses_only_a_true_key():
    secrets = screened(api_key=KEY, header="X-Team: observability").secrets
    assert scrubbed(json.dumps(["observability", KEY]).encode(), secrets) == b'["observability", "[redacted]"]'


def failing(mock, said=lambda call: "boom"):
    server = mock(lambda call: call.reply(500, {"error": said(call)}))
    server.pages["/v1/models"] = {"data": [{"id": "my-model-7b", "max_model_len": 8192}]}
    return server


@pytest.mark.parametrize("model", ["my-model-7b", None])
def test_stored_bodies_are_exact_when_a_header_repeats_the_model_or_a_prompt(mock, model):
    server = failing(mock)
    headers = {"X-Route": "my-model-7b", "X-Team": "observability"}
    loadgen.run(server.url, model=model, header=headers, data=["On observability"], output_tokens=4, out="run")
    stored = [path.read_bytes() for path in Path("run/incidents").rglob("bodies/*")]
    assert stored
    assert set(stored) <= {call.raw for call in server.calls}
    assert json.loads(Path("run/run.json").read_text())["dialect"]["model"] == "my-model-7b"


def test_the_line_for_a_reproducer_asks_the_shell_for_what_was_hidden():
    run = Run(command="shrink", settings=screened(url="h?jwt=MadeUp", header="X-Api-Key: MadeUp").shown)
    expected = 'LOADGEN_HEADERS="${LOADGEN_HEADERS:?}" python repro.py "${LOADGEN_URL:?}"'
    assert script_line("repro.py", run) == expected


def printed_commands(summary):
    page = Path(summary.report).read_text()
    blocks = [html.unescape(text) for text in re.findall(r">(loadgen (?:run|ramp|soak|replay|shrink) [^<·]*)<", page)]
    lines = {*blocks, summary.next_command or ""}
    assert blocks or summary.command == "shrink"
    return {line for line in lines if line.startswith("loadgen ")}


def as_pasted(line, environment, monkeypatch):
    """The settings that the line comes to, through a real shell, the real parser and the command's own checks."""
    script = f"""loadgen() {{ printf '%s\\0' "$@"; }}; {line}"""
    shell = subprocess.run(["sh", "-c", script], env=os.environ | environment, capture_output=True, text=True)
    assert shell.returncode == 0, shell.stderr
    words = shell.stdout.split("\0")[:-1]
    prepared = []

    def prepare(command, url, options, _progress, source, _notices):
        prepared.append(command.prepare(parse_options(command.name, command.options, url, options, source)))
        raise SystemExit(0)

    monkeypatch.setattr(output, "execute", prepare)
    done = CliRunner().invoke(build_app(words[0]), words, catch_exceptions=False)
    assert done.exit_code == 0, (line, done.output)
    return prepared[0].settings


def test_every_printed_command_runs_and_holds_no_secret(mock, monkeypatch):
    def echoing():
        return failing(mock, lambda call: f"{call.path} {call.headers['Cookie'][9:]} {call.headers['Authorization']}")

    restart = 'true --config \'{"x": "MadeUp-3"}\''
    cookie = "a=1; sid=MadeUp-2"
    reach = {"api_key": "MadeUp-1", "header": {"Cookie": cookie}, "restart_cmd": restart, "insecure": False}
    lengths = {"input_tokens": {"median": 24, "p99": 30}, "output_tokens": 4}
    good, bad, other = (server.url.replace("//", "//me:MadeUp-5@") for server in (mock(), echoing(), echoing()))
    bad += "?jwt=MadeUp-4"
    runs = [
        (good, loadgen.ramp(good, max_concurrency=1, max_error_rate=1e-7, **lengths, **reach)),
        (other, loadgen.soak(other, requests=2, on_failure="stop", check_content=False, **TINY, **reach)),
        (bad, loadgen.run(bad, requests=1, out="run", **lengths, **reach)),
        (bad, loadgen.replay("run/incidents/001", bad, **reach)),
        (bad, loadgen.shrink("run", bad, max_trials=1, max_restarts=0, **reach)),
        (good, loadgen.replay("run", good, **reach)),
    ]
    variables = {"LOADGEN_API_KEY": "MadeUp-1", "LOADGEN_HEADER_COOKIE": cookie, "LOADGEN_RESTART_CMD": restart}
    for url, summary in runs:
        for line in printed_commands(summary):
            settings = as_pasted(line, variables | {"LOADGEN_URL": url}, monkeypatch)
            assert (settings.url, settings.api_key, settings.restart_cmd) == (url, "MadeUp-1", restart), line
            assert settings.header == [f"Cookie: {cookie}"]
    assert [path for path in Path().rglob("*") if path.is_file() and b"MadeUp" in path.read_bytes()] == []


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "mcp", "authorization": "MadeUp-12345"}]},
        {"tools": [{"headers": {"Authorization": "Bearer MadeUp-12345"}}]},
        {"tools": [{"headers": {"X-Team-Key": "MadeUp-12345"}}]},
        {"tools": [{"server_url": "https://h/mcp?token=MadeUp-12345"}]},
        {"mcp_servers": [{"name": "a", "authorization_token": "MadeUp-12345"}]},
        {"data_sources": [{"parameters": {"authentication": {"type": "api_key", "key": "MadeUp-12345"}}}]},
        {"input": {"api_keys": ["MadeUp-12345"]}},
    ],
)
def test_a_key_is_found_at_any_depth(fields):
    assert min(screened(param=fields).secrets, key=len) == "MadeUp-12345"


def test_schemas_and_messages_hold_no_keys():
    example = {"password": "correct horse", "token": "the next word"}
    schema = {"properties": {"password": {"type": "string"}, "token": {"enum": ["a"]}}, "examples": [example]}
    tools = [{"function": {"parameters": schema}}, {"name": "f", "parameters": schema}, {"input_schema": schema}]
    messages = [{"role": "assistant", "content": [{"type": "tool_use", "input": example}]}]
    assert screened(param={"tools": tools, "messages": messages, "guided_json": schema}).secrets == []


@pytest.mark.parametrize("way", ["body", "curl", "data", "sweep"])
def test_a_tools_key_is_sent_and_reaches_no_file(mock, way):
    server = failing(mock, lambda call: call.raw.decode())
    tool = {"type": "mcp", "authorization": "MadeUp-12345", "headers": {"Authorization": "Bearer MadeUp-67890"}}
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "tools": [tool]})
    Path("given").write_text(f"curl http://h/v1/chat/completions -d '{body}'" if way == "curl" else body)
    if way == "sweep":
        loadgen.sweep(server.url, body=json.loads(body), grid="param.seed=1,2", max_concurrency=1, out="run")
    else:
        loadgen.run(server.url, requests=1, out="run", **{way: "given"})
    assert any(b"MadeUp-12345" in call.raw for call in server.calls)
    assert [path for path in Path("run").rglob("*") if path.is_file() and b"MadeUp" in path.read_bytes()] == []
