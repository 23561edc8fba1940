"""Every option, once: the command line's flags and the Python API's keywords both come from here."""

import difflib
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationError

from loadgen.errors import UsageError
from loadgen.model import FAILURES, Api, Json
from loadgen.slo import parse_slo
from loadgen.units import parse_duration
from loadgen.workload.profile import Count, Fraction, Strict, Tokens, Window


def flag(default: Any, metavar: str, text: str, *aliases: str) -> Any:
    return Field(default, description=text, json_schema_extra={"metavar": metavar, "aliases": list(aliases)})


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _headers(value: object) -> object:
    lines = [f"{name}: {text}" for name, text in value.items()] if isinstance(value, dict) else _listed(value)
    if isinstance(lines, list) and not all(re.fullmatch(r"[\w!#$%&'*+.^`|~-]+:[ -~\t]*", str(h)) for h in lines):
        raise ValueError("write it as 'Name: value', in ASCII on one line")
    return lines


def _api_key(value: str) -> str:
    if not re.fullmatch(r"[ -~]*", value.strip()):
        raise ValueError("the key holds a line break or a character that is not ASCII")
    return value.strip().removeprefix("Bearer ")


def _params(value: object) -> object:
    if not isinstance(pairs := _listed(value), list | tuple):
        return value
    params = {}
    for pair in pairs:
        key, sign, text = str(pair).partition("=")
        if not (key and sign):
            raise ValueError("write it as key=value, such as temperature=0.7")
        try:
            params[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            if text[:1] in ("{", "["):
                raise ValueError(f"the value of {key} is not valid JSON; quote it for the shell") from None
            params[key] = text
    return params


def _growth(value: object) -> object:
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip()[:-1]) / 100
    if isinstance(value, str) and re.fullmatch(r"\d+\.?\d*", value) and float(value) > 5:
        raise ValueError(f"write {value}% for a percentage")
    return value


def _not_bare_one(value: object) -> object:
    if isinstance(value, str) and value.strip() == "1":
        raise ValueError("write 1% or 100%")
    return value


def _web_url(value: str) -> str:
    url = value if "://" in value else f"http://{value}"
    if not re.fullmatch(r"https?://(\S*@)?[\w.:\[\]-]+([/?]\S*)?", url):
        raise ValueError("give an http:// or https:// URL")
    return url


def _path(value: object) -> object:
    return str(Path(value).expanduser()) if isinstance(value, Path) else value


Seconds = Annotated[float, Field(gt=0), BeforeValidator(parse_duration)]
Wait = Annotated[float, BeforeValidator(parse_duration)]
Positive = Annotated[float, Field(gt=0)]
Growth = Annotated[float, Field(ge=0), BeforeValidator(_growth)]
File = Annotated[str, BeforeValidator(_path)]
WebUrl = Annotated[str, AfterValidator(_web_url)]
Texts = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)]
Level = Annotated[Count, Field(le=1_000_000)]
Levels = Annotated[
    list[Level],
    Field(min_length=1),
    BeforeValidator(lambda v: re.split(r"[,\s]+", v.strip(", ")) if isinstance(v, str) else v),
    AfterValidator(lambda levels: sorted(set(levels))),
]


class Target(Strict):
    api: Api | None = flag(None, "API", "chat, completions or triton. Default: discovered.")
    model: str | None = flag(None, "NAME", "The model to ask for. Default: discovered.")
    api_key: Annotated[str, AfterValidator(_api_key)] | None = flag(
        None, "KEY", "Sent as a bearer token. Default: $LOADGEN_API_KEY."
    )
    header: Annotated[list[str], BeforeValidator(_headers)] = flag([], "'NAME: VALUE'", "An extra header.", "-H")
    cacert: File | None = flag(None, "FILE", "Trust the certificates in this PEM file.")
    insecure: bool = flag(False, "", "Do not check the server's certificate.")
    proxy: WebUrl | None = flag(None, "URL", "An HTTP proxy. Never taken from the environment.")


class Requests(Strict):
    stream: bool | None = flag(None, "", "Stream the answers. Default: where the server can.")
    output_tokens: Tokens | None = flag(None, "N", "Answer length: 512, 100..900 or 10%.")
    param: Annotated[dict[str, JsonValue], BeforeValidator(_params)] = flag(
        {}, "KEY=VALUE", "A field for every request body. The value is JSON or text."
    )
    context_window: Window | None = flag(None, "N", "Default: the server's, or 8192.")
    seed: int | None = flag(None, "N", "The same seed sends the same bytes. Default: random.")
    too_long: Literal["clip", "skip"] = flag("clip", "clip|skip", "For a file's rows that cannot fit the window.")
    skip_bad_rows: bool = flag(False, "", "Skip and count a file's unreadable rows instead of stopping.")


class Workload(Strict):
    profile: File | None = flag(None, "NAME|FILE", "See `loadgen profiles`. Default: mixed-length.")
    input_tokens: Tokens | None = flag(None, "N", "Prompt length: 512, 100..900 or 80%..95%.")
    body: File | None = flag(None, "FILE", "One JSON body, sent byte for byte every time.")
    data: File | None = flag(None, "FILE", "Requests from a trace, data set or prompt file, in order.")


class Ramp(Strict):
    max_concurrency: Level = flag(256, "N", "The highest level to try.")
    levels: Levels | None = flag(None, "1,8,64", "Climb these levels instead of 1, 2, 4, ...")
    rounds: Count = flag(3, "N", "Requests for each user at each level.")
    level_duration: Seconds | None = flag(None, "T", "Hold each level this long instead.")
    resolution: Count = flag(1, "N", "Stop narrowing when the bracket is this wide.")


class Load(Strict):
    concurrency: Level | None = flag(None, "N", "Keep this many requests in flight. Default: 1.", "-c")
    rate: Positive | None = flag(None, "R", "Or send this many a second, whatever the answers do.")
    arrivals: Literal["poisson", "constant", "bursty"] = flag(
        "poisson", "KIND", "With --rate: poisson, constant or bursty."
    )


class Extent(Strict):
    requests: Count | None = flag(None, "N", "Stop after this many requests.", "-n")
    duration: Seconds | None = flag(None, "T", "Stop sending after this long: 90s, 15m, 8h.")
    grace: Wait | None = flag(None, "T", "After --duration, wait only this long for open requests.")
    max_in_flight: Level = flag(4096, "N", "With --rate or a trace, drop and count requests beyond this.")


class Soak(Strict):
    on_failure: Literal["stop", "continue"] = flag("continue", "stop|continue", "What a failure does to the soak.")
    max_decay: Growth = flag(1.0, "PERCENT", "Fail if the server gets this much slower. 1.0 is 100%.")


class Resume(Strict):
    resume: File | None = flag(None, "RUN", "Continue a run that was killed, with its stored settings.")


class Replay(Strict):
    attempts: Count = flag(1, "N", "How many times to send an incident or a run.")
    speed: Positive = flag(1.0, "X", "Play this many times faster.")
    max_gap: Wait | None = flag(None, "T", "Cap each idle gap, after --speed. Default: 60s.")


class Shrink(Strict):
    max_trials: Count = flag(400, "N", "Stop after this many trials and keep the best case.")


class Budgets(Strict):
    max_duration: Seconds | None = flag(None, "T", "Stop after this long in all.")
    max_restarts: Annotated[int, Field(ge=0)] | None = flag(None, "N", "Restart the server at most N times.")
    max_total_tokens: Count | None = flag(None, "N", "Stop after this many input and output tokens.")


class Judging(Strict):
    max_error_rate: Annotated[Fraction, BeforeValidator(_not_bare_one)] = flag(
        0.0, "SHARE", "The share of requests that may fail: 0.01 or 1%."
    )
    allow: Texts = flag([], "OUTCOME|TEXT", "Do not count this outcome, or errors with this text.")
    slo: Annotated[Texts, AfterValidator(lambda texts: [parse_slo(text).text for text in texts])] = flag(
        [], "SLO", "An objective to hold, such as 'ttft.p99<2s'."
    )
    stall_timeout: Seconds = flag(60.0, "T", "The longest gap between tokens.")
    first_token_timeout: Seconds = flag(600.0, "T", "The longest wait for the first token.")
    timeout: Seconds = flag(1800.0, "T", "The longest whole request.")
    check_content: bool | None = flag(None, "", "Look for cross-talk and garbage. Default: in soak only.")


class Server(Strict):
    server_cmd: str | None = flag(None, "CMD", "Start the server with this, restart it, and end it.")
    restart_cmd: str | None = flag(None, "CMD", "Restart a server run elsewhere: 'docker restart llm'.")
    wait_ready: Wait | None = flag(None, "T", "Wait this long for the server to come up.")
    recovery_timeout: Wait | None = flag(None, "T", "Wait for recovery. Default: 30s; 20m with a command.")
    server_log: File | None = flag(None, "FILE", "The server's log, to quote after a failure.")
    metrics_url: WebUrl | None = flag(None, "URL", "Prometheus metrics. Default: the target's /metrics.")


class Scale(Strict):
    workers: Annotated[Count, Field(le=1024)] | None = flag(None, "N", "Send from this many processes.")
    ray: str | None = flag(None, "ADDRESS", "Run the workers on this Ray cluster.")


class Output(Strict):
    out: File | None = flag(None, "DIR", "Where to keep the run. Default: a dated folder under runs/.")
    junit: File | None = flag(None, "FILE", "Also write the result as JUnit XML.")
    notify: WebUrl | None = flag(None, "URL", "POST JSON here at the first failure and at the end.")


class Settings(
    Target, Requests, Workload, Ramp, Load, Extent, Soak, Resume, Replay, Shrink,
    Budgets, Judging, Server, Scale, Output,
):  # fmt: skip
    command: str
    url: str
    source: File | None = None  # what replay and shrink read

    def given(self, *names: str) -> list[str]:
        """Those of `names` that the user set, spelt as flags."""
        return [as_flag(name) for name in names if name in self.model_fields_set]


_EVERYWHERE = (Budgets, Judging, Server, Output)
COMMANDS: dict[str, tuple[type[Strict], ...]] = {
    "ramp": (Target, Workload, Requests, Ramp, Resume, Scale, *_EVERYWHERE),
    "run": (Target, Workload, Requests, Load, Extent, Scale, *_EVERYWHERE),
    "soak": (Target, Workload, Requests, Load, Extent, Soak, Resume, Scale, *_EVERYWHERE),
    "replay": (Target, Replay, Requests, Extent, Scale, *_EVERYWHERE),
    "shrink": (Target, Shrink, *_EVERYWHERE),
}
_EXCLUSIVE = (
    ("concurrency", ("rate",), "Cap an open loop with --max-in-flight."),
    ("concurrency", ("arrivals", "max_in_flight"), "That is for an open loop, with --rate."),
    ("rounds", ("level_duration",), "Choose one."),
    ("server_cmd", ("restart_cmd",), "loadgen restarts a server that it started."),
    ("data", ("profile", "input_tokens"), "The file sets the prompts."),
    ("resume", ("out",), "A resumed run stays in its folder."),
    ("body", ("profile", "input_tokens", "output_tokens", "param", "data"), "A body is sent byte for byte."),
)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def make_settings(command: str, url: str, options: Json, source: object = None) -> Settings:
    known = [name for group in COMMANDS[command] for name in group.model_fields]
    options = {name: value for name, value in options.items() if value is not None}
    for name in options:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            raise UsageError(f"{command} has no option {name}.", f"Did you mean {close[0]}?" if close else "")
    if key := os.environ.get("LOADGEN_API_KEY"):
        options.setdefault("api_key", key)
    try:
        settings = Settings.model_validate(options | {"command": command, "url": url, "source": source})
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        raise UsageError(f"{as_flag(str(problem['loc'][0]))}: {message}.") from None
    for name, others, hint in _EXCLUSIVE:
        if settings.given(name) and (clash := settings.given(*others)):
            raise UsageError(f"{as_flag(name)} cannot be combined with {clash[0]}.", hint)
    if settings.given("arrivals") and not settings.rate:
        raise UsageError("--arrivals needs --rate.")
    if settings.requests and settings.concurrency and settings.requests < settings.concurrency:
        raise UsageError(
            f"{settings.requests} requests cannot reach a concurrency of {settings.concurrency}.",
            f"Use -n {settings.concurrency} or more.",
        )
    for slo in map(parse_slo, settings.slo):
        if settings.rate and slo.metric == "requests_per_s" and slo.limit >= settings.rate:
            raise UsageError(f"No server can meet {slo.text} at --rate {settings.rate:g}.", "Raise the rate.")
    settings.allow = [part for text in settings.allow for part in _outcomes_or_text(text)]
    if not settings.allow:
        settings.model_fields_set.discard("allow")
    return settings


def _outcomes_or_text(text: str) -> list[str]:
    parts = [part.strip() for part in text.split(",")]
    for part in parts:
        if part.lower() not in FAILURES and (close := difflib.get_close_matches(part, FAILURES, 1, 0.9)):
            raise UsageError(f"--allow: there is no outcome {part}.", f"Did you mean {close[0]}?")
    return parts if FAILURES.issuperset(parts) else [text]


# What a stored run may never decide: a secret, a command, an address, or a file to read or write.
_NEVER_INHERITED = {*Server.model_fields, *Output.model_fields, *Target.model_fields, "ray", "resume"} - {
    "api",
    "model",
}


def stored_options(run: Json) -> Json:
    """The options that an earlier run was given, as far as it is safe to use them again."""
    known = {name for group in COMMANDS.get(run["command"], ()) for name in group.model_fields} - _NEVER_INHERITED
    return {name: run["settings"].get(name) for name in run.get("given", ()) if name in known}


def settings_of_run(run: Json, url: str) -> Settings:
    return make_settings(run["command"], url, stored_options(run))
