"""A hunt's parts of the page: a card for each failure, and the matrix of feature pairs."""

from pathlib import Path
from typing import Literal, NamedTuple

from loadgen.model.failure import Failure
from loadgen.model.hunt import Coverage, HuntFinding, Sighted
from loadgen.report.words import findings as words
from loadgen.store.fold import Fold
from loadgen.store.folder import MANIFEST, incident_in
from loadgen.text import clip
from loadgen.units import plural, show_duration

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


class Cell(NamedTuple):
    state: Literal["tried", "untried", "finding", "same"]
    meaning: str
    findings: list[int]


def finding_cards(fold: Fold) -> list[Card]:
    cards = []
    for _, found in sorted(fold.hunt.findings.items()):
        finding = found.finding
        figures = [plural(finding.requests, "request"), words.reproduced(finding)]
        files = _present(fold.folder, finding, _FINDING_FILES)
        cards.append(_card(finding, found.failure, True, words.needs(finding), figures, files))
    return cards


def unconfirmed_cards(fold: Fold) -> list[Card]:
    cards = []
    for _, suspected in sorted(fold.hunt.unconfirmed.items()):
        suspect = suspected.unconfirmed
        figures = [plural(suspect.requests, "request")]
        files = _present(fold.folder, suspect, (MANIFEST,))
        text = words.why_unconfirmed(suspect)
        cards.append(_card(suspect, suspected.failure, suspect.fails, text, figures, files))
    return cards


def _card(sighted: Sighted, failure: Failure, fails: bool, text: str, figures: list[str], files: list[str]) -> Card:
    ended = failure.server_exit and f"The server {failure.server_exit}."
    said = [words.said(sighted), failure.excerpt, ended, failure.server_said]
    return Card(
        id=sighted.id,
        title=words.title(sighted),
        fails=fails,
        text=text,
        features=sighted.features,
        figures=" · ".join([*figures, f"first at {show_duration(sighted.found_s)}"]),
        said="\n".join(clip(part, _SAID_WIDTH) for part in said if part),
        log_tail=failure.log_tail,
        folder=sighted.folder,
        files=files,
    )


def _present(run: Path, sighted: Sighted, names: tuple[str, ...]) -> list[str]:
    folder = incident_in(run, sighted.folder)
    return [name for name in names if folder and (folder / name).is_file()]


def pair_matrix(coverage: Coverage, findings: list[HuntFinding]) -> dict[str, list[Cell]]:
    """A row and a column for each supported feature. A finding that needs only one stands on the diagonal."""
    untried = set(map(frozenset, coverage.untried_pairs))
    return {row: [_cell(row, column, untried, findings) for column in coverage.features] for row in coverage.features}


def _cell(row: str, column: str, untried: set[frozenset[str]], findings: list[HuntFinding]) -> Cell:
    pair = frozenset((row, column))
    if row == column:
        name = f"{row} alone"
        ids = [finding.id for finding in findings if set(finding.features) == pair]
    else:
        name = f"{row} with {column}"
        ids = [finding.id for finding in findings if set(finding.features) >= pair]
    if ids:
        return Cell("finding", f"{name}: part of finding {', '.join(map(str, ids))}", ids)
    if row == column:
        return Cell("same", row, [])
    if pair in untried:
        return Cell("untried", f"{name}: not tried", [])
    return Cell("tried", f"{name}: tried", [])
