"""An answer that was to be JSON, and is not."""

import json

from loadgen.checks.check import Answered
from loadgen.text import one_line


def find(answered: Answered) -> str | None:
    """One that ran into its limit is rightly unfinished."""
    if answered.finish == "length" or not _wants_json(answered.request.body or b""):
        return None
    try:
        json.loads(answered.text)
    except (ValueError, RecursionError):
        return one_line(answered.text)
    return None


def _wants_json(body: bytes) -> bool:
    if b'"response_format"' not in body and b'"guided_json"' not in body:  # spares decoding a long prompt
        return False
    fields = json.loads(body)
    if "guided_json" in fields:
        return True
    wanted = fields.get("response_format")
    return isinstance(wanted, dict) and "json" in str(wanted.get("type"))
