"""Settings into run.json, less their secrets, and back again as far as that is safe."""

import json
from pathlib import Path

from loadgen.masking import Redactor
from loadgen.model.format import Json
from loadgen.settings.options import (
    Groups,
    JudgingOptions,
    OutputOptions,
    ServerOptions,
    Settings,
    TargetOptions,
    names_in,
)
from loadgen.settings.parse import check_together, parse_values
from loadgen.settings.secrets import screen_settings
from loadgen.workload.workloads import BODY_COPY, CURL_COPY, DATA_COPY, PROFILE_COPY, as_lines

# What a stored run may never decide: a secret, a command, an address, or a file to read or write.
_NEVER_INHERITED = {
    *names_in((TargetOptions, ServerOptions, OutputOptions)),
    *("ray", "resume", "known", "url", "source", "curl", "pasted", "known_bodies", "private_texts"),
}
INHERITABLE = (Settings.model_fields.keys() - _NEVER_INHERITED) | {"api", "model"}
_COPIES = {"profile": PROFILE_COPY, "body": BODY_COPY, "data": DATA_COPY, "source": DATA_COPY}
LOGINS = "logins"  # beside the options: which of the URLs had one


def inline_copies(settings: Settings) -> dict[str, bytes]:
    """Files for what was given from Python in a file's place, so that the commands in reports can name them."""
    if settings.pasted:
        return {CURL_COPY: settings.pasted.text.encode()}
    copies = {}
    for option, name in _COPIES.items():
        content = getattr(settings, option)
        if isinstance(content, list) and name == DATA_COPY:
            copies[name] = as_lines(content)
        elif isinstance(content, list):
            copies[name] = json.dumps({"requests": content}, ensure_ascii=False).encode(errors="replace")
        elif isinstance(content, dict):
            copies[name] = json.dumps(content, ensure_ascii=False).encode(errors="replace")
    return copies


def to_stored(settings: Settings, groups: Groups, folder: Path, redact: Redactor) -> Json:
    paths = {
        option: str(folder / name)
        for option, name in _COPIES.items()
        if isinstance(getattr(settings, option), dict | list)
    }
    if settings.pasted:
        paths["body"] = str(folder / CURL_COPY)
    names = {"url", "source", *names_in(groups)}
    screened = screen_settings(settings)
    stored = settings.but(**paths).model_dump(mode="json", include=names) | screened.shown
    if screened.logins:
        stored[LOGINS] = screened.logins
    without_keys: Json = redact.in_value(stored)
    return without_keys


def from_stored(options: Json) -> Settings:
    safe = {name: value for name, value in options.items() if name in INHERITABLE and value is not None}
    return parse_values(safe | {"url": ""})


def judging_of(options: Json, check_content: bool = False) -> Json:
    """What an incident keeps, so that it is judged again as it was."""
    judging = {name: options[name] for name in JudgingOptions.model_fields if name in options}
    if check_content:  # a command may have it on unasked
        judging["check_content"] = check_content
    return judging


def inheriting(settings: Settings, earlier: Settings) -> Settings:
    """What the user says now comes first."""
    inherited = earlier.model_fields_set - settings.model_fields_set
    return check_together(settings.but(**{name: getattr(earlier, name) for name in inherited}))
