"""Whether a length really worked. A server may take a request, and use only a part of it."""

from loadgen.errors import StopReason
from loadgen.model.axis import OUTPUT_TOKENS, Axis
from loadgen.model.judgement import Judgement, LengthCut, Unforced
from loadgen.protocols.lengths import falls_short
from loadgen.store.shortfall import Counted
from loadgen.store.tally import Tally

# A count may be this far off: a prompt's is a guess without a tokenizer, and some servers leave out a cached template.
_MISCOUNT_SHARE = 0.03
_MISCOUNT_TOKENS = 2


def judge_length(tally: Tally, earlier: list[Tally], axis: Axis, template_tokens: int) -> Judgement | None:
    """A few missing tokens are a cut only if a longer request has plainly been cut to the same count."""
    slack = _MISCOUNT_TOKENS if axis is OUTPUT_TOKENS else _MISCOUNT_TOKENS + template_tokens
    others = filter(None, (_worst(other, axis) for other in earlier))
    caps = {other.counted for other in others if _is_plain(other, slack)}
    worst = _worst(tally, axis)
    if worst and worst.missing > 0 and (_is_plain(worst, slack) or worst.counted in caps):
        return Judgement("failed", "cut", LengthCut(axis, worst.asked, worst.counted))
    if axis is OUTPUT_TOKENS and tally.shortfall and tally.stats.ok:
        longest = tally.shortfall.longest_answer
        asked = int(tally.start.level)
        if falls_short(longest, asked, counted=bool(tally.stats.counted)):
            return Judgement("inconclusive", StopReason.LEVEL_NOT_REACHED, Unforced(longest, asked))
    return None


def _worst(tally: Tally, axis: Axis) -> Counted | None:
    return tally.shortfall.worst.get(axis.length) if tally.shortfall else None


def _is_plain(seen: Counted, slack: int) -> bool:
    return seen.missing > _MISCOUNT_SHARE * seen.asked + slack
