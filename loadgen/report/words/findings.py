"""What is said of a hunt's findings and its coverage, in every format."""

from collections.abc import Sequence

from loadgen.model.hunt import Coverage, HuntFinding, KnownFinding, Sighted, Unconfirmed
from loadgen.model.summary import Doubt, ErrorGroup
from loadgen.protocols.gateways import page_text
from loadgen.text import one_line
from loadgen.units import plural

NO_EPISODE = Doubt("The hunt ended before its first episode.", "Give it a longer --duration.")
_HUNT_LONGER = "Hunt again with the same --seed and a longer --duration."
NO_ANSWER = Doubt("No request of the hunt got a complete answer.", "If it was throttled, lower --max-concurrency.")
STATUS = {"shows": "still shows", "mended": "mended", "untried": "not tried"}
_WHY_UNCONFIRMED = {
    "not_repeated": "It did not come back when its requests were sent again",
    "no_restart": "The server could not be restarted to try it again",
    "no_time": "The hunt ended before it was confirmed",
}
_TITLE_WIDTH = 200


def turned_away(errors: ErrorGroup) -> Doubt:
    count = plural(errors.count, "request")
    return Doubt(
        f"The hunt could not deliver its load. The server turned {count} away: {errors.example}",
        "Lift the rate limit, or lower --max-concurrency.",
    )


def left_open(suspect: Unconfirmed) -> Doubt:
    return Doubt(f"The hunt ended before it could confirm or rule out a failure: {title(suspect)}", _HUNT_LONGER)


def not_looked_into(errors: ErrorGroup) -> Doubt:
    failed = plural(errors.count, "request")
    return Doubt(f"The hunt ended before it had looked into {failed} that failed: {errors.example}", _HUNT_LONGER)


def title(sighted: Sighted | KnownFinding) -> str:
    return one_line(sighted.title, _TITLE_WIDTH)


def numbered(finding: HuntFinding) -> str:
    return f"Finding {finding.id}: {title(finding)}"


def said(sighted: Sighted) -> str:
    return page_text(sighted.message) if sighted.message else ""


def needs(finding: HuntFinding) -> str:
    return f"It {finding.needs.rstrip('.')}."


def reproduced(finding: HuntFinding) -> str:
    """With what is still open about it."""
    parts = [f"reproduced {finding.reproduced} of {finding.attempts}"]
    if not finding.minimal:
        parts.append("may shrink further")
    if not finding.script:
        parts.append("repro.py has not shown it")
    return ", ".join(parts)


def why_unconfirmed(suspect: Unconfirmed) -> str:
    seen = "once" if suspect.seen == 1 else f"in {plural(suspect.seen, 'episode')}"
    lost = ", and the server stayed broken" if suspect.lasting else ""
    weight = "That fails the hunt." if suspect.fails else "That does not fail the hunt."
    if suspect.is_open and not suspect.fails:
        weight = "So the hunt cannot pass."
    return f"It showed {seen}{lost}. {_WHY_UNCONFIRMED.get(suspect.why, suspect.why)}. {weight}"


def known_counts(known: Sequence[KnownFinding]) -> str:
    statuses = [each.status for each in known]
    shows = statuses.count("shows")
    mended = statuses.count("mended")
    parts = [f"{shows} still {'shows' if shows == 1 else 'show'}", f"{mended} {'is' if mended == 1 else 'are'} mended"]
    if untried := statuses.count("untried"):
        parts.append(f"{untried} could not be tried")
    return f"Of {plural(len(known), 'known finding')}, {', '.join(parts[:-1])} and {parts[-1]}."


def pairs(coverage: Coverage) -> str:
    return f"{coverage.pairs_tried:,} of {plural(coverage.pairs_total, 'feature pair')}"


def some_of(names: Sequence[str], most: int) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
