"""The options that can hold a secret: how each is shown, and the secrets themselves."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from loadgen.model.format import Json
from loadgen.settings.options import Settings
from loadgen.settings.screen import Screen, has_login
from loadgen.settings.screen_command import screen_command
from loadgen.text import REDACTED, Guess

_URLS = ("url", "proxy", "metrics_url")
_COMMANDS = ("server_cmd", "restart_cmd")
_SECRET_PARAM = re.compile(r"api.?key|secret|password|(access|auth).?token|authorization", re.I)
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
            shown[name] = screen_command(screen, command)
    if settings.api_key:
        screen.key(settings.api_key)
        shown["api_key"] = REDACTED
    if settings.notify:
        _in_webhook(screen, settings.notify)
        shown["notify"] = REDACTED
    _in_params(screen, "", settings.param)
    if settings.pasted:
        _in_params(screen, "", settings.body)
    for body in settings.profile_bodies:
        _in_params(screen, "", body)
    # A guess that is also on show, as a model's name or in a path, is no secret.
    public = " ".join([settings.model or "", *(shown.get(name, "") for name in (*_URLS, *_COMMANDS))])
    guesses = [Guess(guess) for guess in sorted(screen.guesses - screen.keys) if guess not in public]
    logins = [name for name, url in urls.items() if has_login(url)]
    return Screened(shown, logins, [*sorted(screen.keys), *guesses])


def _in_webhook(screen: Screen, url: str) -> None:
    screen.url(url)
    path = urlsplit(url).path
    if len(path) > _LONGEST_PLAIN_PATH:
        screen.key(path)


def _in_params(screen: Screen, name: str, value: object) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            _in_params(screen, key, item)
    elif isinstance(value, str) and _SECRET_PARAM.search(name):
        screen.key(value)
