"""A profile with one of its lengths set by a ramp's level."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from loadgen.model.axis import Axis
from loadgen.model.endpoint import Calibration
from loadgen.model.request import BLOCK, Request, Skipped, Source
from loadgen.workload.lengths import Length
from loadgen.workload.profile import Kind, Profile
from loadgen.workload.synthetic import Synthetic

_NO_WINDOW = 1 << 40  # tokens


def without_limits(calibration: Calibration) -> Calibration:
    """The limits are what is being tested, so nothing is cut to fit them, and no refusal is excused by them."""
    return replace(calibration, window=_NO_WINDOW, window_known=True, max_prompt=None, margin=0)


def stretched(source: Synthetic, axis: Axis, tokens: int) -> Synthetic:
    window = source.calibration.window
    kinds = [_at(kind, axis, tokens, window) if isinstance(kind, Kind) else kind for kind in source.profile.requests]
    profile: Profile = source.profile.model_copy(update={"requests": kinds})
    return Synthetic(profile, source.seed, without_limits(source.calibration), source.dialect)


def _at(kind: Kind, axis: Axis, tokens: int, window: int) -> Kind:
    lengths = {
        "input_tokens": _in_tokens(kind.input_tokens, window),
        "output_tokens": _in_tokens(kind.output_tokens, window),
        axis.length: Length(tokens, tokens),
        "turns": Length(1, 1),  # a later one would be longer than the level
    }
    return kind.model_copy(update=lengths)


def _in_tokens(length: Length, window: int) -> Length:
    """A share is of the real window."""
    return Length(*length.bounds(window), length.skewed)


@dataclass(frozen=True)
class ByTrial:
    """The requests of a stored ramp whose trials each had a length of their own."""

    source: Synthetic
    axis: Axis
    lengths: dict[int, int]  # by block of indexes

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request | Skipped]:
        tokens = self.lengths.get(first // BLOCK)
        source: Source = stretched(self.source, self.axis, tokens) if tokens else self.source
        return source.requests(first, part, parts)
