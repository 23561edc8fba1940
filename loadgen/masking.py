"""Masks secrets and private prompts in what a server says, and keys in the requests that are stored."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable
from functools import lru_cache
from html.entities import codepoint2name
from typing import Any
from urllib.parse import quote

from loadgen.error_text import REDACTED, Quotes

DISTINCTIVE = 8  # characters. From this length on, a match inside a word or a prompt is no accident.

_SURELY_SECRET = re.compile(
    r"secret(?!ar)|passw|passphrase|credential|connection_?string|authorization|(api|access|private)_?key"
    r"|(access|auth|api|bearer|hf|refresh|session)_?token"
)
_MAY_BE_SECRET = re.compile(
    r"(keys?|token|auth|authentication|jwt|bearer|cookies?|login)$|(^|_)(pass|pwd?|pin|otp|dsn)$"
)
# Masking these would change what a replay tests.
_OTHER_SENSE = re.compile(r"(cache|routing)_key$|(^|_)(eos|bos|pad|stop|max|min|num|per|one)_token$|^pwd$")
# A server may print a key that loadgen was never given, such as one from its own configuration.
_LABEL = r"(?:key|token|secret|password)"
_LABELLED_KEY = re.compile(
    rf"""({_LABEL}(?:=|["']\s*[:,]\s*)[\["']*|--[\w-]{{0,40}}{_LABEL} +|Bearer +|\b(?=(?:hf_|sk-)[a-z\d-]{{16}}))"""
    r"(?:[\w+/.~-]{16,}|(?=\w*\d)(?=\w*[a-z])\w{6}[\w+/.~-]*)=*",  # a long value, or one of letters and digits
    re.I,
)
# A field's name and its value, if that is a string or a whole number. Of a list, it takes the first item.
_JSON_FIELD = re.compile(r'("([\w.-]{1,80})"\s*:\s*\[?\s*)("(?:[^"\\]|\\.){1,4000}"|\d+\b)')
_KEY_LIKE = re.compile(r"(Bearer )?\S{16,}")

_LONGEST_RESPELT = 400  # characters. The pattern for all spellings of a longer secret takes seconds to compile.

_quotes_of = lru_cache(maxsize=2)(Quotes)  # every trial and probe has a redactor of its own


class Guess(str):
    """A value that is not known to be safe. It is masked in a server's words, and never in a request."""


class Private(str):
    """A user's prompt. Whatever a server quotes of it is masked."""


def plain_name(name: str) -> str:
    """Return one spelling for `--api-key`, `apiKey` and `API_KEY`."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


@lru_cache(maxsize=1024)
def names_a_secret(name: str) -> bool:
    name = plain_name(name)
    return bool(_SURELY_SECRET.search(name) or (_MAY_BE_SECRET.search(name) and not _OTHER_SENSE.search(name)))


class Redactor:
    """Masks secrets wherever they turn up, in any usual spelling."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        secrets = [secret for secret in secrets if secret.strip()]
        self._quotes = _quotes_of(tuple(text for text in secrets if isinstance(text, Private)))
        self._keys = {secret for secret in secrets if not isinstance(secret, Guess | Private)}
        # Longest first, since one secret can hold another.
        ordered = sorted({secret for secret in secrets if not isinstance(secret, Private)}, key=len, reverse=True)
        self._patterns = {secret: _pattern_of(secret) for secret in ordered}

    def __call__(self, text: str) -> str:
        """Mask a server's words."""
        return self._quotes.masked(self._without_secrets(text))

    def in_error(self, message: str) -> str:
        return self._quotes.masked_error(self._without_secrets(message))

    def _without_secrets(self, text: str) -> str:
        for secret, pattern in self._patterns.items():
            if len(secret) > 1:  # a dummy such as "x" or "1" would only garble the server's words
                text = REDACTED.join(pattern.sub(REDACTED, part) for part in text.split(REDACTED))
        return _LABELLED_KEY.sub(rf"\1{REDACTED}", text)

    def in_request(self, text: str) -> str:
        """Mask the keys in JSON that requests are made from. All the rest must stay exact.

        A short key may be an ordinary word, so it is masked only in a field whose name says that it is secret.
        """
        return self._without_long_keys(_JSON_FIELD.sub(self._field, text))

    def in_value(self, value: Any, name: str = "") -> Any:
        """Return a copy of a JSON value, masked as by `in_request`."""
        if isinstance(value, dict):
            return {key: self.in_value(item, str(key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.in_value(item, name) for item in value]
        if type(value) in (str, int) and self._is_key(name, str(value)):
            return REDACTED
        return self._without_long_keys(value) if isinstance(value, str) else value

    def _field(self, field: re.Match[str]) -> str:
        is_key = self._is_key(field[2], field[3].removeprefix('"').removesuffix('"'))
        return f'{field[1]}"{REDACTED}"' if is_key else field[0]

    def _is_key(self, name: str, value: str) -> bool:
        """Each row of a file may have a key of its own, so one that looks like a key need not be known."""
        if not names_a_secret(name):
            return False
        if _KEY_LIKE.fullmatch(value) and _SURELY_SECRET.search(plain_name(name)):
            return True
        return any(self._patterns[key].fullmatch(value) for key in self._keys)

    def _without_long_keys(self, text: str) -> str:
        for secret, pattern in self._patterns.items():
            if secret in self._keys and len(secret) >= DISTINCTIVE:
                text = pattern.sub(REDACTED, text)
        return text


@lru_cache(maxsize=1024)
def _pattern_of(secret: str) -> re.Pattern[str]:
    """A short key such as "test" is replaced as a whole word only, or it would garble messages."""
    if len(secret) > _LONGEST_RESPELT:
        return re.compile(
            "|".join(map(re.escape, (secret, json.dumps(secret)[1:-1], quote(secret, safe="", errors="replace"))))
        )
    spelt = "".join(map(_spellings, secret))
    if len(secret) < DISTINCTIVE:
        return re.compile(rf"(?:(?<![^\W_])(?<!\d\.)|(?<=%[\dA-F]{{2}})|(?<=\\[nrt])){spelt}(?![^\W_]|\.\d|-\w)")
    in_base64 = b64encode(secret.encode(errors="replace")).decode().rstrip("=")
    return re.compile(f"{spelt}|{''.join(map(_spellings, in_base64))}")


def _spellings(character: str) -> str:
    """As itself, and escaped for JSON, a URL or HTML. Each gateway on the way may escape it once more."""
    code = ord(character)
    backslashes = r"\\\\{0,6}"
    in_json = json.dumps(character).strip('"')
    in_url = "".join(f"%(?:25)*(?i:{byte:02x})" for byte in character.encode(errors="replace"))
    forms = [in_url, rf"{backslashes}(?i:u{code:04x}|x{code:02x})", rf"&#(?:0*{code}|(?i:x0*{code:x}));"]
    if not character.isalnum():
        forms.append(backslashes + re.escape(character))
    if character == " ":  # also as it stands between a flag and its value, in a list or a dict
        forms.append(r"[+=:,'\" ]{1,4}")
    if not character.isascii() or not character.isprintable():
        forms.append(re.escape(in_json))
    if code in codepoint2name:
        forms.append(f"&{codepoint2name[code]};")
    return f"(?:{'|'.join([*forms, re.escape(character)])})"
