"""Keep foreign text harmless: no secrets, no control characters, no unbounded length."""

import re
from collections.abc import Iterable
from typing import Any

REDACTED = "[redacted]"
SECRET_NAME = r"(?:key|token|secret|passw(?:or)?d|auth(?:orization)?|sig(?:nature)?|credentials?)"

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_PIECE = re.compile(r"[\u2e80-\ud7ff]|[^\W\u2e80-\ud7ff]{1,12}|[^\w\s]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey or that XML forbids."""
    return _CONTROL.sub(lambda m: ascii(m[0])[1:-1], text.replace("\r\n", "\n"))


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def one_line(text: str, limit: int = 200) -> str:
    return clip(printable(" ".join(text.split())), limit)


def estimate_tokens(text: str, sample: int = 20_000) -> int:
    """A token for each word, mark or CJK character: exact for synthetic prompts, a little low for prose."""
    if len(text) > sample:
        return len(_PIECE.findall(text[:sample])) * len(text) // sample
    return len(_PIECE.findall(text))


class Redactor:
    """Replaces known secrets wherever they turn up."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        # A short key such as "test" is replaced as a whole word only, or it would garble messages.
        patterns = [
            re.escape(secret) if len(secret) >= 8 else rf"(?<![\w.-]){re.escape(secret)}(?![\w-])"
            for secret in sorted(set(secrets), key=len, reverse=True)
            if len(secret) >= 4
        ]
        self._pattern = re.compile("|".join(patterns)) if patterns else None

    def __call__(self, text: str) -> str:
        return self._pattern.sub(REDACTED, text) if self._pattern else text

    def deep(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.deep(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.deep(item) for item in value]
        return self(value) if isinstance(value, str) else value
