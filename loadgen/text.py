"""Keep foreign text harmless: no secrets, no control characters, no unbounded length."""

import re
from collections.abc import Iterable, Sequence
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


def one_line(text: str, limit: int = 200) -> str:
    joined = " ".join(text.split())
    return clip(printable(joined), limit)


def either(choices: Sequence[str]) -> str:
    """As in "a, b or c"."""
    return f"{', '.join(choices[:-1])} or {choices[-1]}"


def estimate_tokens(text: str, sample: int = 20_000) -> int:
    """A token for each word, mark or CJK character: exact for synthetic prompts, a little low for prose.

    A long text is judged by its first `sample` characters, so that counting does not hold up sending.
    """
    if len(text) <= sample:
        return len(_PIECE.findall(text))
    in_sample = len(_PIECE.findall(text[:sample]))
    return in_sample * len(text) // sample


class Redactor:
    """Replaces known secrets wherever they turn up."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        # Longest first, since one secret can hold another.
        ordered = sorted(set(secrets), key=len, reverse=True)
        patterns = [_secret_pattern(secret) for secret in ordered if len(secret) >= _SHORTEST_SECRET]
        self._pattern: re.Pattern[str] | None = None
        if patterns:
            self._pattern = re.compile("|".join(patterns))

    def __call__(self, text: str) -> str:
        if self._pattern is None:
            return text
        return self._pattern.sub(REDACTED, text)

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
    if len(secret) >= _DISTINCTIVE_SECRET:
        return re.escape(secret)
    return rf"(?<![\w.-]){re.escape(secret)}(?![\w-])"
