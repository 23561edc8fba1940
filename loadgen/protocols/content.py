"""Signs that a complete answer is still wrong."""

import json
import zlib

from loadgen.model import Request
from loadgen.text import one_line


def content_warning(request: Request, text: str, finish: str | None) -> str | None:
    """`kind: example`, or None for an answer that looks fine."""
    if _wants_json(request) and finish != "length":
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            return f"invalid_json: {one_line(text)}"
    # Prose compresses about threefold, and a stuck model's output far more.
    tail = text[-1000:].encode()
    packer = zlib.compressobj(1, wbits=11, memLevel=1)  # the default clears 256 kB for every answer
    if len(tail) >= 80 and len(packer.compress(tail) + packer.flush()) - 8 < len(tail) / 10:
        return f"degenerate: {one_line(text[-200:])}"
    if text.count("\ufffd") > max(8, len(text) / 4):
        return f"degenerate: {one_line(text)}"
    return None


def _wants_json(request: Request) -> bool:
    body = request.body or b""
    if b'"response_format"' not in body and b'"guided_json"' not in body:
        return False
    fields = json.loads(body)
    wanted = fields.get("response_format")
    return "guided_json" in fields or (isinstance(wanted, dict) and "json" in str(wanted.get("type")))
