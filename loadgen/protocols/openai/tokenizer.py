"""The /tokenize route, which vLLM, SGLang, llama.cpp and TGI each spell in their own way."""

import msgspec

from loadgen.model.endpoint import Dialect
from loadgen.protocols.discovery import Pages, field

_TEXT_FIELDS = ("prompt", "content", "inputs")  # each server reads its own, and ignores the others


async def tokenize(pages: Pages, dialect: Dialect, text: str) -> list[int]:
    body = {"model": dialect.model, "add_special_tokens": False, **dict.fromkeys(_TEXT_FIELDS, text)}
    answer = (await pages.optional("/tokenize", msgspec.json.encode(body))).json()
    tokens = answer if isinstance(answer, list) else field(answer, "tokens")
    if not isinstance(tokens, list):
        return []
    ids = [field(token, "id") if isinstance(token, dict) else token for token in tokens]
    return [number for number in ids if type(number) is int]
