"""Keep foreign text harmless: no secrets, no control characters, no unbounded length."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable, Sequence
from html.entities import codepoint2name
from typing import Any

REDACTED = "[redacted]"
SECRET_NAME = r"(?:key|token|secret|passw(?:or)?d|auth(?:orization)?|sig(?:nature)?|credentials?)"

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_PIECE = re.compile(r"[\u2e80-\ud7ff]|[^\W\u2e80-\ud7ff]{1,12}|[^\w\s]")

_SHORTEST_SECRET = 4  # anything shorter turns up in ordinary text
_DISTINCTIVE_SECRET = 8  # from this length on, a match inside a word is no accident


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey or that XML forbids."""
    return _CONTROL.sub(_escaped, text.replace("\r\n", "\n"))


def _escaped(character: re.Match[str]) -> str:
    return ascii(character[0]).strip("'")


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return text[: limit - 1] + "…"


def clip_middle(text: str, limit: int, end: int) -> str:
    """Its last `end` characters stay."""
    return text if len(text) <= limit else clip(text, limit - end) + text[-end:]


def one_line(text: str, limit: int = 200) -> str:
    joined = " ".join(text.split())
    return clip(printable(joined), limit)


def either(choices: Sequence[str]) -> str:
    """As in "a, b or c"."""
    return " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))


def estimate_tokens(text: str, sample: int = 20_000) -> int:
    """A token for each word, mark or CJK character: exact for synthetic prompts, a little low for prose.

    A long text is judged by its first `sample` characters, so that counting does not hold up sending.
    """
    if len(text) <= sample:
        return len(_PIECE.findall(text))
    in_sample = len(_PIECE.findall(text[:sample]))
    return in_sample * len(text) // sample


class Guess(str):
    """A secret only in that it is not known to be safe. It is hidden in a server's words, never in a request."""


class Redactor:
    """Replaces known secrets wherever they turn up, in any usual spelling."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        # Longest first, since one secret can hold another.
        ordered = sorted(set(secrets), key=len, reverse=True)
        self._secrets = [secret for secret in ordered if len(secret) >= _SHORTEST_SECRET]
        self._patterns = [re.compile(_secret_pattern(secret)) for secret in self._secrets]

    def without_guesses(self) -> "Redactor":
        """For what requests are made from, which must stay exact."""
        return Redactor(secret for secret in self._secrets if not isinstance(secret, Guess))

    def __call__(self, text: str) -> str:
        for pattern in self._patterns:
            text = pattern.sub(REDACTED, text)
        return text

    def deep(self, value: Any) -> Any:
        """A copy of a JSON value, with its strings redacted."""
        if isinstance(value, dict):
            return {key: self.deep(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.deep(item) for item in value]
        if isinstance(value, str):
            return self(value)
        return value


def _secret_pattern(secret: str) -> str:
    """A short key such as "test" is replaced as a whole word only, or it would garble messages."""
    spelt = "".join(map(_spellings, secret))
    if len(secret) < _DISTINCTIVE_SECRET:
        return rf"(?<![\w.-]){spelt}(?![\w-])"
    in_base64 = b64encode(secret.encode(errors="replace")).decode().rstrip("=")
    return f"{spelt}|{''.join(map(_spellings, in_base64))}"


def _spellings(character: str) -> str:
    """As itself, and escaped for JSON, a URL or HTML. Each gateway on the way may escape it once more."""
    code = ord(character)
    backslashes = r"\\\\{0,6}"
    in_json = json.dumps(character).strip('"')
    in_url = "".join(f"%(?:25)*(?i:{byte:02x})" for byte in character.encode(errors="replace"))
    forms = [in_url, rf"{backslashes}(?i:u{code:04x}|x{code:02x})", rf"&#(?:0*{code}|(?i:x0*{code:x}));"]
    if not character.isalnum():
        forms.append(backslashes + re.escape(character))
    if character == " ":
        forms.append(r"\+")
    if not character.isascii() or not character.isprintable():
        forms.append(re.escape(in_json))
    if code in codepoint2name:
        forms.append(f"&{codepoint2name[code]};")
    return f"(?:{'|'.join([*forms, re.escape(character)])})"
