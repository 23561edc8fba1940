"""What a hunt has tried, and what it has not."""

from itertools import combinations

from loadgen.model.hunt import Coverage
from loadgen.store.hunt import HuntLog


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
        steered=hunt.steered,
        untried_pairs=sorted(pairs - hunt.pairs),
        episodes=hunt.episodes,
    )
