"""Text after a stop string."""

from loadgen.checks.check import Answered

_CONTEXT = 40  # characters shown before it


def find(answered: Answered) -> str | None:
    """Some servers keep the stop string, with the rest of its last token. So a further word must follow."""
    options = answered.options
    asked = options.get("stop") or options.get("stop_words") or options.get("sampling_param_stop")
    if not asked or options.get("echo"):
        return None
    stops = [stop for stop in (asked if isinstance(asked, list) else [asked]) if stop and isinstance(stop, str)]
    for choice in answered.choices:
        text = choice.text.decode(errors="replace")
        for stop in stops:
            before, _, after = text.partition(stop)
            if len(f"x{after}".split()) > 1:
                return f"{stop!r} in: {before[-_CONTEXT:]}{stop}{after}"
    return None
