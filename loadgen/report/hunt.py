"""A hunt's catch as a list, for the closing screen and the exports: findings, unconfirmed failures, and known ones."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple

from loadgen.model.failure import Failure
from loadgen.model.hunt import Coverage, HuntFailure, HuntFinding, KnownFinding, Status, Unconfirmed
from loadgen.model.summary import Doubt, ErrorGroup, Summary
from loadgen.protocols.faults import page_text
from loadgen.store.folder import MANIFEST, incident_in
from loadgen.store.hunt import HuntLog
from loadgen.store.state import RunState
from loadgen.text import clip, one_line
from loadgen.units import plural, show_duration

# What is said of a hunt's findings and its coverage, in every format.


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


def left_open_text(suspect: Unconfirmed) -> Doubt:
    return Doubt(f"The hunt ended before it could confirm or rule out a failure: {title(suspect)}", _HUNT_LONGER)


def not_looked_into(errors: ErrorGroup) -> Doubt:
    failed = plural(errors.count, "request")
    return Doubt(f"The hunt ended before it had looked into {failed} that failed: {errors.example}", _HUNT_LONGER)


def title(sighted: HuntFailure | KnownFinding) -> str:
    return one_line(sighted.title, _TITLE_WIDTH)


def numbered(finding: HuntFinding) -> str:
    return f"Finding {finding.id}: {title(finding)}"


def server_said(sighted: HuntFailure) -> str:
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


# A hunt's catch as a list, for the closing screen and the exports: findings, unconfirmed failures, and known ones.


Weight = Literal["fails", "excused", "fine"]  # what it means for the verdict
_KNOWN: dict[Status, Weight] = {"shows": "excused", "untried": "excused", "mended": "fine"}


class FindingEntry(NamedTuple):
    sort: Literal["finding", "unconfirmed", "known"]
    id: int
    title: str
    weight: Weight
    details: list[str]
    said: str = ""  # the server's own words, or what a check saw


def entries(summary: Summary) -> list[FindingEntry]:
    """Empty for any other command."""
    return [
        *map(finding_entry, summary.findings or ()),
        *map(unconfirmed_entry, summary.unconfirmed or ()),
        *map(_known_entry, summary.known or ()),
    ]


def failure_is_listed(summary: Summary) -> bool:
    """Then the summary's `failure` is only the first of the list, and needs no telling of its own."""
    return any(entry.weight == "fails" for entry in entries(summary))


def finding_entry(finding: HuntFinding) -> FindingEntry:
    details = [needs(finding), f"{finding.folder}: {reproduced(finding)}"]
    return FindingEntry("finding", finding.id, title(finding), "fails", details, server_said(finding))


def unconfirmed_entry(suspect: Unconfirmed) -> FindingEntry:
    weight: Weight = "fails" if suspect.fails else "excused"
    details = [f"{suspect.folder}: {why_unconfirmed(suspect)}"]
    return FindingEntry("unconfirmed", suspect.id, title(suspect), weight, details, server_said(suspect))


def _known_entry(known: KnownFinding) -> FindingEntry:
    return FindingEntry("known", known.id, title(known), _KNOWN[known.status], [STATUS[known.status]])


# What a hunt has tried, and what it has not.


def supported_pairs(hunt: HuntLog) -> set[tuple[str, str]]:
    """Each in alphabetical order, as the journal has them."""
    return set(combinations(sorted(set(hunt.survey.features)), 2)) if hunt.survey else set()


def coverage_of(hunt: HuntLog) -> Coverage:
    survey = hunt.survey
    pairs = supported_pairs(hunt)
    return Coverage(
        features=survey.features if survey else [],
        unsupported=list(survey.unsupported) if survey else [],
        pairs_tried=len(pairs & hunt.pairs),
        pairs_total=len(pairs),
        why_unsupported=survey.unsupported if survey else {},
        skipped=survey.skipped if survey else [],
        avoided=hunt.avoided,
        untried_pairs=sorted(pairs - hunt.pairs),
        episodes=hunt.episodes,
    )


# A hunt's parts of the page: a card for each failure, and the matrix of feature pairs.


_FINDING_FILES = ("repro.py", "repro.sh", "issue.md")
_SAID_WIDTH = 1000


class Card(NamedTuple):
    id: int
    title: str
    fails: bool
    text: str
    features: list[str]
    figures: str
    said: str
    log_tail: list[str]
    folder: str
    files: list[str]  # those that are there


class MatrixCell(NamedTuple):
    state: Literal["tried", "untried", "finding", "same"]
    meaning: str
    findings: list[int]


def finding_cards(state: RunState) -> list[Card]:
    cards = []
    for _, found in sorted(state.hunt.findings.items()):
        finding = found.finding
        figures = [plural(finding.requests, "request"), reproduced(finding)]
        files = _present(state.folder, finding, _FINDING_FILES)
        cards.append(_card(finding, found.failure, True, needs(finding), figures, files))
    return cards


def unconfirmed_cards(state: RunState) -> list[Card]:
    cards = []
    for _, suspected in sorted(state.hunt.unconfirmed.items()):
        suspect = suspected.unconfirmed
        figures = [plural(suspect.requests, "request")]
        files = _present(state.folder, suspect, (MANIFEST,))
        text = why_unconfirmed(suspect)
        cards.append(_card(suspect, suspected.failure, suspect.fails, text, figures, files))
    return cards


def _card(sighted: HuntFailure, failure: Failure, fails: bool, text: str, figures: list[str], files: list[str]) -> Card:
    ended = failure.server_exit and f"The server {failure.server_exit}."
    said = [server_said(sighted), failure.excerpt, ended, failure.server_said]
    return Card(
        id=sighted.id,
        title=title(sighted),
        fails=fails,
        text=text,
        features=sighted.features,
        figures=" · ".join([*figures, f"first at {show_duration(sighted.found_s)}"]),
        said="\n".join(clip(part, _SAID_WIDTH) for part in said if part),
        log_tail=failure.log_tail,
        folder=sighted.folder,
        files=files,
    )


def _present(run: Path, sighted: HuntFailure, names: tuple[str, ...]) -> list[str]:
    folder = incident_in(run, sighted.folder)
    return [name for name in names if folder and (folder / name).is_file()]


def pair_matrix(coverage: Coverage, findings: list[HuntFinding]) -> dict[str, list[MatrixCell]]:
    """A row and a column for each supported feature. A finding that needs only one stands on the diagonal."""
    untried = set(map(frozenset, coverage.untried_pairs))
    return {row: [_cell(row, column, untried, findings) for column in coverage.features] for row in coverage.features}


def _cell(row: str, column: str, untried: set[frozenset[str]], findings: list[HuntFinding]) -> MatrixCell:
    pair = frozenset((row, column))
    if row == column:
        name = f"{row} alone"
        ids = [finding.id for finding in findings if set(finding.features) == pair]
    else:
        name = f"{row} with {column}"
        ids = [finding.id for finding in findings if set(finding.features) >= pair]
    if ids:
        return MatrixCell("finding", f"{name}: part of finding {', '.join(map(str, ids))}", ids)
    if row == column:
        return MatrixCell("same", row, [])
    if pair in untried:
        return MatrixCell("untried", f"{name}: not tried", [])
    return MatrixCell("tried", f"{name}: tried", [])
