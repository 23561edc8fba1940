"""The text in a cell, which may hold lists and objects."""

from typing import Any

from loadgen.model.format import Json
from loadgen.protocols.messages import content_text
from loadgen.workload.data.fields import is_blank, quoted
from loadgen.workload.data.row import BadRow

_LABELS = ("id", "label", "labels")
# As Hugging Face, the chat APIs and llama.cpp keep them.
_MEDIA_KEYS = {"bytes", "sampling_rate", "image_url", "input_audio", "video_url", "multimodal_data"}
_MEDIA_TYPES = ("image", "audio", "video")


def holds_media(key: str) -> BadRow:
    hint = "Send only its text with --column prompt=NAME, or pass --skip-bad-rows."
    return BadRow(f"{quoted(key)} holds images, audio or video, which are not read from files", hint)


def text_in(key: str, value: Any, between: str = " ") -> str:
    """`value` stands under `key`. `between` parts its items, and a space those inside them."""
    if is_blank(value):
        return ""
    if isinstance(value, dict):
        value = _worded(key, value)
    if isinstance(value, list):
        return between.join(filter(None, (text_in(key, item) for item in value)))
    return str(value)


def _worded(key: str, value: Json) -> list[Any]:
    if value.get("type") in _MEDIA_TYPES or any(value.get(name) for name in _MEDIA_KEYS):
        raise holds_media(key)
    if value.keys() <= {"name", "contents"} and "contents" in value:  # aiperf's `texts`
        return [value["contents"]]
    is_message = "role" in value or str(value.get("type")).endswith("text")
    if is_message and (text := content_text(value)):
        return [text]
    return [item for name, item in value.items() if name not in _LABELS] or list(value.values())
