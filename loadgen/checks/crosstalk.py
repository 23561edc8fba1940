"""One request's text in another's answer."""

from loadgen.checks.check import Answered
from loadgen.workload.prompts import markers_in


def find(answered: Answered) -> str | None:
    """A marker has a checksum, so no model writes one by chance."""
    body = answered.request.body or b""
    for text in answered.texts:
        for marker in markers_in(answered.seed, text):
            if marker.encode() not in body:
                return marker
    return None
