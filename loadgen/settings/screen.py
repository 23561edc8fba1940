"""Show the parts of a value that are known to be safe, hide the rest, and remember what was hidden."""

import json
import re
from base64 import b64decode
from contextlib import suppress
from urllib.parse import unquote, unquote_plus

from loadgen.settings.harmless import is_harmless, is_name, is_reference, names_a_secret
from loadgen.text import REDACTED

# With those that a browser adds, or a command made from its curl line would ask for a dozen variables.
_HARMLESS_HEADER = re.compile(
    r"accept(-encoding|-language)?|content-type|user-agent|host|connection|cache-control|pragma|priority|dnt"
    r"|sec-(ch-ua.*|fetch-.*|gpc)|x-requested-with|anthropic-(version|beta)|openai-beta"
)
_PAGE_HEADERS = ("origin", "referer")
_URL = re.compile(
    r"(?P<scheme>[\w+.:-]+://)?(?:(?P<login>[^/?]*)@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<rest>.*)", re.S
)
_QUERY_PART = re.compile(r"(?<=[?&#])(?:([^&#=]*)=(?!=*(?:$|[&#])))?([^&#]*)")
_SHORTEST_KEY = 8  # a value of no known purpose is looked for in other text once it is long enough to be a key
_KEY_LIKE = re.compile(r"[\w+/~-]{8,}=*")
_PASSWORD = re.compile(r":([^\s:/]+)@")
_ASSIGNED = re.compile(r"""([\w-]+)["']?\s*[=:]\s*["']?([^\s"',;&)}]+)""")


class Screen:
    def __init__(self, model: str | None = None) -> None:
        self.keys: set[str] = set()  # their place says that they are secret
        self.guesses: set[str] = set()  # they are only not known to be safe
        self._model = model

    def key(self, value: str) -> str:
        if not value or value == self._model:
            return value
        self.keys.add(value)
        # A server may echo one part: the token without "Bearer", or one key of a list.
        self.keys.update(part for part in re.split(r"[\s,]+", value) if len(part) >= _SHORTEST_KEY)
        return REDACTED

    def guess(self, value: str) -> str:
        if not value or value == self._model:
            return value
        if len(value) >= _SHORTEST_KEY and not re.search(r"\s", value):
            self.guesses.add(value)
        # The rest of a phrase or a script may be just what the server's log should say.
        self.guesses.update(word for word in _KEY_LIKE.findall(value) if not is_name(word) or _is_mixed(word))
        self.guesses.update(_PASSWORD.findall(value))
        for name, assigned in _ASSIGNED.findall(value):
            if names_a_secret(name) and not is_reference(assigned):
                self.guesses.add(assigned)
        return REDACTED

    def value(self, name: str, text: str) -> str:
        """Of a flag, a variable, a query or a JSON key."""
        if is_reference(text):
            return text
        if names_a_secret(name):
            return self.key(text)
        if text.startswith(("{", "[")):
            return self._json_text(name, text)
        if re.fullmatch(r"[\w+.:-]+://\S*", text):
            return self._foreign_url(text)
        if (pair := re.fullmatch(r"([\w.-]+)=([^=].*)", text, re.S)) and is_name(pair[1]):
            return text if is_harmless(name, text) else f"{pair[1]}={self.value(pair[1], pair[2])}"
        return text if is_harmless(name, text) else self.guess(text)

    def header(self, line: str) -> str:
        name, _, value = line.partition(":")
        value = value.strip()
        scheme, _, credential = value.rpartition(" ")
        if _HARMLESS_HEADER.fullmatch(name.lower()) or value in ("", self._model):
            return line
        if name.lower() in _PAGE_HEADERS and self.value(name, value) == value:
            return line
        if is_reference(credential) and scheme in ("", "Bearer"):
            return line
        if name.lower() == "cookie":
            self._cookies(value)
        if scheme.lower() == "basic":
            with suppress(ValueError):
                self.login(b64decode(credential).decode())
        if names_a_secret(name):
            self.key(value)
            self.key(credential)
        elif not is_harmless(name, value):
            self.guess(value)
        return f"{name}: {REDACTED}"

    def _cookies(self, value: str) -> None:
        for cookie in value.split(";"):
            name, _, content = cookie.strip().partition("=")
            self.value(name, content.strip('"'))
            self.value(name, unquote(content.strip('"')))

    def login(self, login: str) -> str:
        user, _, password = login.partition(":")
        self.key(password or user)
        self.key(unquote(password or user))
        self.guess(user if not is_name(user) else "")
        return REDACTED

    def url(self, text: str) -> str:
        """One that loadgen itself calls. It is shown without its login."""
        parts = _URL.fullmatch(text.strip().strip("'\""))
        assert parts
        if parts["login"]:
            self.login(parts["login"])
        return f"{parts['scheme'] or ''}{parts['host']}{parts['path']}{self._query(parts['rest'])}"

    def _foreign_url(self, text: str) -> str:
        """It may be a webhook, whose path is its key, or a database's, whose password is seldom escaped."""
        scheme, _, rest = text.partition("://")
        login, at, address = rest.rpartition("@")
        parts = _URL.fullmatch(address)
        assert parts
        host, *settings = parts["host"].split(";")
        authority = ";".join([host, *(self.value("", setting) for setting in settings)])
        steps = [step if is_name(step) else self.guess(step) for step in parts["path"].split("/")]
        return f"{scheme}://{login and self.login(login)}{at}{authority}{'/'.join(steps)}{self._query(parts['rest'])}"

    def _query(self, query: str) -> str:
        return _QUERY_PART.sub(self._query_part, query)

    def _query_part(self, part: re.Match[str]) -> str:
        name, written = part[1] or "", part[2]
        meant = unquote(written)
        secret_here = name == "code"  # Azure's name for a function's key
        if not secret_here and self.value(name, meant) == meant:
            return part[0]
        hide = self.key if secret_here or names_a_secret(name) else self.guess
        for spelling in (written, meant, unquote_plus(written)):
            hide(spelling)
        return f"{name}={REDACTED}" if name else REDACTED

    def _json_text(self, name: str, text: str) -> str:
        try:
            value = json.loads(text)
            shown = self._json(name, value)
        except (ValueError, RecursionError):
            return self.guess(text)
        return text if shown == value else json.dumps(shown)

    def _json(self, name: str, value: object) -> object:
        if isinstance(value, dict):
            shown = {}
            for key, item in value.items():
                item_name = name if names_a_secret(name) else key
                shown[key if is_name(key) else self.guess(key)] = self._json(item_name, item)
            return shown
        if isinstance(value, list):
            return [self._json(name, item) for item in value]
        if isinstance(value, str):
            return self.value(name, value)
        if type(value) is int and self.value(name, str(value)) == REDACTED:
            return REDACTED
        return value


def _is_mixed(word: str) -> bool:
    return bool(re.search(r"\d", word) and re.search("[A-Za-z]", word))


def has_login(url: str) -> bool:
    parts = _URL.fullmatch(url)
    return bool(parts and parts["login"])
