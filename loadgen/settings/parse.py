"""What a user gave, into settings."""

import difflib
import os
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import ValidationError

from loadgen.errors import UsageError
from loadgen.model.axis import RATE
from loadgen.model.slo import parse_slo
from loadgen.settings.curl.unfold import with_curl
from loadgen.settings.options import Groups, Settings, as_flag, names_in


class _Clash(NamedTuple):
    option: str
    others: tuple[str, ...]
    hint: str


_OWN_BYTES = "A body is sent byte for byte. Change a field of it with --param, such as --param max_tokens=500."
_CLASHES = (
    _Clash("concurrency", ("rate",), "Cap an open loop with --max-in-flight."),
    _Clash("concurrency", ("arrivals", "max_in_flight"), "That is for an open loop, with --rate."),
    _Clash("range", ("levels", "max_concurrency"), "Choose one."),
    _Clash("start", ("levels",), "Choose one."),
    _Clash("rounds", ("level_duration",), "Choose one."),
    _Clash("server_cmd", ("restart_cmd",), "loadgen restarts a server that it started."),
    _Clash("data", ("profile", "input_tokens"), "The file sets the prompts."),
    _Clash("resume", ("out",), "A resumed run stays in its folder."),
    _Clash("curl", ("profile", "input_tokens", "output_tokens", "data"), _OWN_BYTES),
    _Clash("body", ("profile", "input_tokens", "output_tokens", "data"), _OWN_BYTES),
)


def parse_options(command: str, groups: Groups, url: str, options: Mapping[str, object], source: object) -> Settings:
    """An option that is None was not given."""
    known = names_in(groups)
    given = {name: value for name, value in options.items() if value is not None}
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            raise UsageError(f"{command} has no option {name}.", f"Did you mean {close[0]}?" if close else "")
    return completed(check_together(parse_values(given | {"url": url, "source": source})))


def completed(settings: Settings) -> Settings:
    """With what a curl line and the environment add."""
    variable = None if settings.given("api_key") else os.environ.get("LOADGEN_API_KEY")
    key = parse_values({"url": "", "api_key": variable}).api_key
    settings = with_curl(settings, key)
    return settings.but(api_key=key) if key and not settings.given("api_key") else settings


def parse_values(values: Mapping[str, object]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        end = "" if message.endswith("?") else "."
        raise UsageError(f"{as_flag(str(problem['loc'][0]))}: {message}{end}") from None


def check_together(settings: Settings) -> Settings:
    """Refuses options that are each fine, and cannot all be meant."""
    for option, others, hint in _CLASHES:
        if settings.given(option) and (clashing := settings.given(*others)):
            raise UsageError(f"{as_flag(option)} cannot be combined with {as_flag(clashing[0])}.", hint)
    if settings.rate:
        _check_floors(settings.slo, settings.rate)
    elif settings.given("arrivals") and settings.axis != RATE.name and not settings.resume:
        raise UsageError("--arrivals needs --rate, or in a ramp --axis rate.")
    if settings.requests and settings.requests < (settings.concurrency or 1):
        message = f"{settings.requests} requests cannot reach a concurrency of {settings.concurrency}."
        raise UsageError(message, f"Use -n {settings.concurrency} or more.")
    return settings


def _check_floors(slos: list[str], rate: float) -> None:
    for slo in map(parse_slo, slos):
        if slo.metric == "requests_per_s" and slo.limit >= rate:
            raise UsageError(f"No server can meet {slo.text} at --rate {rate:g}.", "Raise the rate.")
