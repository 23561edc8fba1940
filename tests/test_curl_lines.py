"""Curl lines as people paste them, into settings. Nothing here opens a socket."""

import json
import re
import shlex
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as effort
from hypothesis import strategies as st

from loadgen.commands.run import RUN
from loadgen.config.parse import parse_options
from loadgen.errors import UsageError
from loadgen.server.discover import make_target

KEY = "sk-Zq81xPw7Lm02Tt"
URL = "https://theirs.invalid/v1/completions"
BODY = '{"prompt": "a b"}'
ESCAPED = BODY.replace('"', '\\"')
AUTH = f"Authorization: Bearer {KEY}"
PLAIN = f"curl {URL} -H '{AUTH}' -d '{BODY}'"


def read(text, url="mine:1", **options):
    Path("line.txt").write_bytes(text.encode())
    return parse_options("run", RUN.options, url, {"curl": "line.txt", **options}, None)


def refusal(text, **options):
    with pytest.raises(UsageError) as raised:
        read(text, **options)
    return str(raised.value)


def continued(sign):
    return f"curl {URL} {sign}  -H '{AUTH}' {sign}  -d '{BODY}'"


PASTED = {
    "prompt": f"(venv) me@box:~/x$ {PLAIN}",
    "root": f"# time /usr/bin/{PLAIN};echo",
    "notebook": f"!{PLAIN} # try it",
    "report": f"I ran curl -N and it's stuck.\n```bash\n$ curl h:1/health\n$ {PLAIN}\n```\ncurl: (52) Empty 'reply",
    "code span": f"Send `{PLAIN}` and see `this`.",
    "one-line fence": f"```{PLAIN}```",
    "continued": continued("\\\n"),
    "trailing spaces": continued("\\  \r\n"),
    "blank lines": continued("\\\n\n") + " \\\n```",
    "comments": continued("\\ # why\n"),
    "joined lines": continued("\\"),
    "lost backslashes": continued("\n") + "\n-bash: oh",
    "later prompts": "$ " + continued("\\\n>"),
    "no-break spaces": continued("\\\n\xa0"),
    "joined flags": f"curl -sSNXPOST -m5 -o out -w '%{{time_total}}' -H'{AUTH}' -Ld'{BODY}' --url {URL}",
    "json": f"curl --compressed --oauth2-bearer {KEY} --json '{BODY}' <{URL}>".replace("<", "'<").replace(">", ">'"),
    "double quotes": f'curl "{URL}" --header "{AUTH}" --data-raw "{ESCAPED}"',
    "c string": f"curl '{URL}' -H $'{AUTH}' --data-binary $'{{\"prompt\":\\x20\"\\u0061\\040b\"}}'",
    "pipe": f"{PLAIN} 2>&1 | jq -r '.x' > \"$OUT\"",
    "redirects": f"curl {URL} 2>/dev/null >> $LOG -H '{AUTH}' -d '{BODY}' &",
    "output": f'{PLAIN}\n{{"error": "it\'s `broken` for $5"}}\n> POST /v1 HTTP/1.1',
    "loop": f"for i in $(seq 9); do {PLAIN} & done",
    "twice": f"{PLAIN}\n{PLAIN}",
    "here-document": f"curl {URL} -H '{AUTH}' -d @- <<EOF | jq\n{BODY}\nEOF\nit's over",
    "piped document": f"cat <<'END' | curl {URL} -H '{AUTH}' -d @-\n{BODY}\nEND",
    "curled": f"curl {URL} –H “{AUTH}” —data ‘{{“prompt”: “a b”}}’",
    "cmd": f'C:\\Users\\me>curl {URL} ^\r\n -H "{AUTH}" ^\r\n -d "{ESCAPED}"',
    "cmd doubled": f'curl {URL} -H "{AUTH}" -d "{{""prompt"": ""a b""}}"',
    "chrome cmd": f'curl ^"{URL}^" ^\n  -H ^"{AUTH}^" ^\n  --data-raw ^"^{{^\\^"prompt^\\^": ^\\^"a b^\\^"^}}^"',
    "older chrome cmd": f'curl "{URL}" ^\n  -H "{AUTH}" ^\n  --data-raw "^{{^\\^"prompt^\\^": ^\\^"a b^\\^"^}}"',
    "powershell": f"PS C:\\> curl.exe {URL} `\r\n>> -H \"{AUTH}\" `\r\n>> -d '{ESCAPED}'",
    "powershell escapes": f'curl.exe {URL} -H "{AUTH}" -d "' + BODY.replace('"', '`"') + '"',
}


@pytest.mark.parametrize("text", PASTED.values(), ids=PASTED)
def test_every_way_to_paste_a_line_means_the_same(text):
    settings = read(text)
    assert (settings.url, settings.api_key, settings.header) == ("mine:1/v1/completions", KEY, [])
    assert settings.pasted.text == BODY


def for_cmd(text):
    escaped = re.sub(r"[^\w\s]", r"^\g<0>", re.sub(r'[\\"]', r"\\\g<0>", text))
    return '^"' + escaped.replace("\n", "^\n\n") + '^"'


QUOTINGS = [
    shlex.quote,
    for_cmd,
    lambda text: '"' + re.sub(r'[\\"$`]', r"\\\g<0>", text) + '"',
    lambda text: "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode()) + "'",
    lambda text: "$'" + json.dumps(text)[1:-1].replace("'", "\\'") + "'",
    lambda text: f"@- <<'EOF'\n{text}\nEOF",
]
HARD = st.lists(st.sampled_from([*"'\"\\$`^%#|<>&;(){}@ \n“’é😀a-", "$HOME", "%PATH%", "curl -d x ", "EOF"])).map(
    "".join
)


@effort(max_examples=60)
@given(HARD, st.sampled_from(QUOTINGS), st.sampled_from([None, 1]))
def test_a_quoted_body_arrives_exactly(prompt, quoted, indent):
    body = json.dumps({"prompt": prompt}, ensure_ascii=False, indent=indent)
    assert read(f"curl {URL} --json {quoted(body)}").pasted.text.rstrip("\n") == body


@effort(max_examples=60)
@given(HARD, st.integers(0, len(PLAIN)))
def test_a_damaged_line_is_read_or_refused_and_never_shows_its_key(damage, place):
    try:
        settings = read(PLAIN[:place] + damage + PLAIN[place:])
    except UsageError as error:
        assert KEY not in str(error)
    else:
        with suppress(UsageError):
            assert make_target(settings).base.split("/")[2] == "mine:1"


def test_curly_quotes_in_a_prompt_stay():
    assert read(f"""curl {URL} -d '{{"prompt": "“a”"}}'""").body == {"prompt": "“a”"}
    assert read(f"curl {URL} -d ‘{{“prompt”: “dogs’ day”}}’").body == {"prompt": "dogs’ day"}


@pytest.mark.parametrize(
    ("own", "theirs", "expected"),
    [
        ("https://mine/team", "h/v1/completions?a=1&b=2", "https://mine/team/v1/completions?a=1&b=2"),
        ("mine/v1/?a=3", "h/openai/v1/completions?a=1", "mine/v1/completions?a=3"),
        ("mine/v1/completions", "h/engines/$NAME/completions", "mine/v1/completions"),
        ("mine/v2/models/b/generate_stream", "h/v2/models/a/generate", "mine/v2/models/b/generate_stream"),
        ("mine/v1", "$BASE_URL/completions", "mine/v1/completions"),
        ("mine", "http://${HOST}:$PORT/v1/completions#top", "mine/v1/completions"),
        ("mine/v1", "h/api/generate", "mine/api/generate"),
        ("mine/team", "h/v1/rerank", "mine/team/v1/rerank"),
        ("mine", "http://<your-host>:8000/v1/completions", "mine/v1/completions"),
        ("mine", "http://h//other.invalid/v1/completions", "mine//other.invalid/v1/completions"),
    ],
)
def test_the_host_is_the_users_and_the_paths_are_joined(own, theirs, expected):
    line = f"curl {theirs} -d '{BODY}'"
    assert read(line, own).url == read(line, expected).url == expected


def test_a_line_decides_nothing_about_the_connection():
    flags = "-k -x proxy.invalid:1 -U a:b --resolve a:1:b -H 'Host: theirs' -H 'Proxy-Authorization: x' -b jar"
    settings = read(f"{PLAIN} {flags} -H 'Content-Length: 3' -H 'X-Team: a' -H 'Accept:' -b a=1 -H 'cookie: b=2'")
    target = make_target(settings)
    assert (target.base, target.proxy, target.insecure) == ("http://mine:1", None, False)
    assert target.headers == {"authorization": f"Bearer {KEY}", "x-team": "a", "cookie": "a=1; b=2"}
    assert "--proxy, --resolve, --insecure" in settings.pasted.notices[0]


@pytest.mark.parametrize(
    ("written", "options", "variable", "header", "sent"),
    [
        (f"-H '{AUTH}'", {"api_key": "own"}, None, "authorization", "Bearer own"),
        (f"-H '{AUTH}'", {}, "own", "authorization", f"Bearer {KEY}"),
        ('-H "Authorization: Bearer $OPENAI_API_KEY"', {}, "own", "authorization", "Bearer own"),
        ('-H "x-api-key: $(cat "a key")"', {"api_key": "own"}, None, "x-api-key", "own"),
        ("-H 'api-key: ${AZURE}'", {"api_key": "own"}, None, "api-key", "own"),
        ('-H "X-Team: $TEAM"', {"header": "x-team: a"}, None, "x-team", "a"),
        ("-u me:word", {}, "own", "authorization", "Basic bWU6d29yZA=="),
    ],
)
def test_the_users_own_key_and_headers_come_first(monkeypatch, written, options, variable, header, sent):
    if variable:
        monkeypatch.setenv("LOADGEN_API_KEY", variable)
    assert make_target(read(f"curl {URL} {written} -d '{BODY}'", **options)).headers[header] == sent


@pytest.mark.parametrize(
    ("rest", "said"),
    [
        ('-H "Authorization: Bearer $OPENAI_API_KEY"', r"\$OPENAI_API_KEY.*\n.*--api-key"),
        (f'-H "Authorization: Bearer ${{K:-{KEY}}}"', r"has \$K,"),
        (f'-H "Authorization: Basic $(echo me:{KEY} | base64)"', r"\$\(echo …\).*\n.*-H"),
        ('-H "x-api-key: %KEY%"', "%KEY%"),
        ('-H "x-api-key: $env:KEY"', r"\$env:KEY"),
        ('-u "me:$WORD"', r"\$WORD"),
        ('-H "X-Id: `touch ran`"', "`…`"),
        ("""-d '{"model": "'"$MODEL"'"}'""", r"the body has \$MODEL"),
        ('-d "$(touch ran)"', r"\$\(touch …\).*\n.*-d @FILE"),
        ('-d @- <<EOF\n{"prompt": "$TEXT"}\nEOF', r"\$TEXT"),
        ("$FLAGS", r"\$FLAGS"),
        ("-d @- <<EOF\n{}", "never ends"),
        ("-d @-", "from a pipe"),
        ("-d @missing.json", "missing.json, and there is no such file"),
        ("""-d '{"prompt": "it's"}'""", "quote on line 1 is never closed"),
        ("""-d '{"messages": [...]}'""", "not JSON at its line 1, column 15"),
        ("-d a=1 -d b=2", "several -d"),
        ("-d [1]", "not a JSON object"),
        ("-F file=@a.wav", "--form"),
        ("-K config", "--config"),
        ("-X PUT", "not POST"),
        (f"-H Authorization: Bearer {KEY}", "3 words that belong to no option"),
        (f"-H {KEY}", "not a header"),
        (f"-H 'x-api-key: é{KEY}'", "not ASCII"),
        ("-d", "ends after -d"),
        (f"-d {{}}\n{PLAIN}", "several requests, on lines 1, 2"),
    ],
)
def test_a_refusal_names_its_cause_and_never_the_key(rest, said):
    body = "" if rest.startswith("-d") else f"-d '{BODY}'"
    message = refusal(f"curl {URL} {body} {rest}")
    assert re.search(said, message)
    assert KEY not in message
    assert not Path("ran").exists()


def test_a_variable_is_named_even_where_the_users_key_replaces_it():
    line = f"""curl {URL} -H "Authorization: Bearer $THEIR_KEY" -d '{BODY}'"""
    assert "$THEIR_KEY" in read(line, api_key="own").pasted.notices[0]


def test_what_is_no_request_or_cannot_go_with_one():
    assert "sends no body" in refusal(f"curl {URL}")
    assert "--body" in refusal(BODY)
    assert "--curl cannot be combined with --body" in refusal(PLAIN, body="x")
    assert "--param max_tokens" in refusal(PLAIN, output_tokens=5)
    assert KEY not in refusal("", curl=f"{URL} -H '{AUTH}'")


@pytest.mark.parametrize(("written", "ending"), [("-d @b.json", ""), ("--json @b.json", "\n"), ("-d @- < b.json", "")])
def test_a_file_is_read_as_curl_would_and_named(written, ending):
    Path("b.json").write_text(BODY + "\n")
    pasted = read(f"curl {URL} {written}").pasted
    assert pasted.text == BODY + ending
    assert f"{Path('b.json').resolve()} (18 bytes)" in pasted.notices[0]


def test_a_line_cannot_send_a_file_from_elsewhere_unless_it_is_a_request(tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    for path in (elsewhere / "login.json", Path(".login.json")):
        path.write_text(json.dumps({"word": KEY}))
    Path("link.json").symlink_to(elsewhere / "login.json")
    for name in (elsewhere / "login.json", ".login.json", "link.json"):
        assert "hidden or outside this folder" in refusal(f"curl h/upload -d @{name}")
    (elsewhere / "b.json").write_text(BODY)
    (elsewhere / "line.txt").write_text(f"curl {URL} -d @b.json")
    assert read(f"curl {URL} -d @{elsewhere}/b.json").pasted.text == BODY
    assert read("", curl=elsewhere / "line.txt").pasted.text == BODY
