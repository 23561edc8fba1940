"""A hunt's catch as a list, for the closing screen and the exports: findings, unconfirmed failures, and known ones."""

from typing import Literal, NamedTuple

from loadgen.model.hunt import HuntFinding, KnownFinding, Status, Unconfirmed
from loadgen.model.summary import Summary
from loadgen.report.words import findings as words

Weight = Literal["fails", "excused", "fine"]  # what it means for the verdict
_KNOWN: dict[Status, Weight] = {"shows": "excused", "untried": "excused", "mended": "fine"}


class Entry(NamedTuple):
    sort: Literal["finding", "unconfirmed", "known"]
    id: int
    title: str
    weight: Weight
    details: list[str]
    said: str = ""  # the server's own words, or what a check saw


def entries(summary: Summary) -> list[Entry]:
    """Empty for any other command."""
    return [
        *map(finding_entry, summary.findings or ()),
        *map(unconfirmed_entry, summary.unconfirmed or ()),
        *map(_known_entry, summary.known or ()),
    ]


def failure_is_listed(summary: Summary) -> bool:
    """Then the summary's `failure` is only the first of the list, and needs no telling of its own."""
    return any(entry.weight == "fails" for entry in entries(summary))


def finding_entry(finding: HuntFinding) -> Entry:
    details = [words.needs(finding), f"{finding.folder}: {words.reproduced(finding)}"]
    return Entry("finding", finding.id, words.title(finding), "fails", details, words.said(finding))


def unconfirmed_entry(suspect: Unconfirmed) -> Entry:
    weight: Weight = "fails" if suspect.fails else "excused"
    details = [f"{suspect.folder}: {words.why_unconfirmed(suspect)}"]
    return Entry("unconfirmed", suspect.id, words.title(suspect), weight, details, words.said(suspect))


def _known_entry(known: KnownFinding) -> Entry:
    return Entry("known", known.id, words.title(known), _KNOWN[known.status], [words.STATUS[known.status]])
