"""The options that can hold a secret: how each is shown, and the secrets themselves."""

import os
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from loadgen.masking import DISTINCTIVE, REDACTED, Guess, Private, names_a_secret
from loadgen.model.format import Json
from loadgen.settings.options import Settings
from loadgen.settings.screen import Screen, has_login

_URLS = ("url", "proxy", "metrics_url")
_COMMANDS = ("server_cmd", "restart_cmd")
# What is said to the model is no secret, whatever it calls its fields: a conversation, and a schema with its examples.
_CONVERSATIONS = ("messages", "input", "contents", "prompt", "system")
_SCHEMAS = {
    *("function", "functions", "input_schema", "input_examples", "properties", "schema", "json_schema"),
    *("response_format", "format", "guided_json", "structured_outputs"),
}
_LONGEST_PLAIN_PATH = 12  # beyond /hook or /api/notify, a webhook's path is its key


class Screened(NamedTuple):
    shown: Json  # by option
    logins: list[str]  # the URLs that are shown without theirs
    secrets: list[str]


def screen_settings(settings: Settings) -> Screened:
    screen = Screen(settings.model)
    shown: Json = {"header": [screen.header(line) for line in settings.header]}
    urls = {name: url for name in _URLS if (url := getattr(settings, name))}
    for name, url in urls.items():
        shown[name] = screen.url(url)
    for name in _COMMANDS:
        if command := getattr(settings, name):
            shown[name] = screen.command(command)
    if settings.api_key:
        screen.key(settings.api_key)
        shown["api_key"] = REDACTED
    if settings.notify:
        _in_webhook(screen, settings.notify)
        shown["notify"] = REDACTED
    _in_params(screen, settings.param)
    if settings.pasted:
        _in_params(screen, settings.body)
    for body in settings.known_bodies:
        _in_params(screen, body)
    # A guess that is also on show, as a model's name or in a path, is no secret.
    public = " ".join([settings.model or "", *(shown.get(name, "") for name in (*_URLS, *_COMMANDS))])
    guesses = [Guess(guess) for guess in sorted(screen.guesses - screen.keys) if guess not in public]
    logins = [name for name, url in urls.items() if has_login(url)]
    return Screened(shown, logins, [*sorted(screen.keys), *guesses, *map(Private, settings.private_texts)])


def _in_webhook(screen: Screen, url: str) -> None:
    screen.url(url)
    path = urlsplit(url).path
    if len(path) > _LONGEST_PLAIN_PATH:
        screen.key(path)


def _in_params(screen: Screen, fields: object) -> None:
    for parent, name, text in _texts(fields):
        if text == REDACTED:
            continue
        if names_a_secret(name):
            screen.value(name, text)
        elif parent.lower().endswith("headers") or text.startswith(("http://", "https://")):
            # A stored request loses only keys, so here whatever is hidden must be one.
            inner = Screen()
            inner.url(text) if text.startswith("http") else inner.header(f"{name}: {text}")
            screen.keys |= inner.keys | {guess for guess in inner.guesses if len(guess) >= DISTINCTIVE}


def secrets_in_environment(settings: Settings) -> list[str]:
    """A server that loadgen starts inherits these, and may print them."""
    if not (settings.server_cmd or settings.restart_cmd or settings.server_log):
        return []
    values = (value for name, value in os.environ.items() if names_a_secret(name) and len(value) >= DISTINCTIVE)
    return [Guess(value) for value in values if not os.path.exists(value)]


def lost_keys(fields: object) -> list[str]:
    """The fields of a stored body that had a secret."""
    return sorted({name for _, name, text in _texts(fields) if REDACTED in text})


def _texts(fields: object) -> Iterator[tuple[str, str, str]]:
    """Each string or whole number that is meant for the server itself, after the name of its object and its own."""
    pending = [("", "", fields)]  # a body may be nested too deeply for recursion
    while pending:
        parent, name, value = pending.pop()
        if isinstance(value, str) or type(value) is int:
            yield parent, name, str(value)
        elif isinstance(value, list) and name not in _CONVERSATIONS:
            pending += [(parent, name, item) for item in value]
        elif isinstance(value, dict):
            pending += [(name, str(key), item) for key, item in value.items() if not _is_schema(name, key, value)]


def _is_schema(parent: str, key: str, siblings: Json) -> bool:
    """Outside a function, `parameters` are options."""
    return key in _SCHEMAS or (key == "parameters" and bool(parent) and "name" in siblings)
