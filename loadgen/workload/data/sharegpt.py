"""ShareGPT's conversations as rows."""

from typing import Any

from loadgen.model.format import Json
from loadgen.protocols.messages import content_text
from loadgen.text import estimate_tokens
from loadgen.workload.data.row import BadRow, Row, said

_ASKERS = ("human", "user")  # those who answer have many more names: gpt, bing, bard, assistant


def sharegpt_row(turns: Any) -> Row:
    """The first question, with the length of the answer that it got."""
    system: list[Json] = []
    row = Row()
    for turn in _checked(turns):
        speaker, text = _speaker_and_text(turn)
        if speaker == "system":
            system = said(text, "system")
        elif speaker in _ASKERS:
            if not row.messages and text.strip():
                row.messages = system + said(text)
        elif row.messages:
            row.output_tokens = estimate_tokens(text) or None
            break
    return row


def _checked(turns: Any) -> list[Json]:
    if not turns:
        return []
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow("conversations is not a list of turns")
    return turns


def _speaker_and_text(turn: Json) -> tuple[str, str]:
    """Copies of the data set differ: some have `from` and `value`, and others `role` and `content`."""
    fields = {key.lower(): value for key, value in turn.items()}
    speaker = fields.get("from") or fields.get("role")
    content = fields.get("value") or fields.get("content")
    return str(speaker).strip().lower(), content_text(content)
