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
_EXACT_TRIALS = 2  # one may be exact by luck


def judge_length(tally: Tally, earlier: list[Tally], axis: Axis, template_tokens: int) -> Judgement | None:
    """A few missing tokens are a cut where shorter requests lost none, or a longer one was cut to the same count."""
    slack = _MISCOUNT_TOKENS if axis is OUTPUT_TOKENS else _MISCOUNT_TOKENS + template_tokens
    others = [seen for other in earlier if (seen := _worst(other, axis))]
    worst = _worst(tally, axis)
    caps = {
        seen.counted for seen in (*others, worst) if seen and (_is_plain(seen, slack) or _is_new(seen, others, slack))
    }
    if worst and worst.missing > 0 and worst.counted in caps:
        return Judgement("failed", "cut", LengthCut(axis, worst.asked, worst.counted))
    if axis is OUTPUT_TOKENS and tally.shortfall and tally.stats.ok:
        longest = tally.shortfall.longest_answer
        asked = int(tally.start.level)
        is_short = longest < asked - slack if tally.stats.counted else falls_short(longest, asked, counted=False)
        if is_short:
            return Judgement("inconclusive", StopReason.LEVEL_NOT_REACHED, Unforced(longest, asked))
    return None


def _worst(tally: Tally, axis: Axis) -> Counted | None:
    return tally.shortfall.worst.get(axis.length) if tally.shortfall else None


def _is_plain(seen: Counted, slack: int) -> bool:
    return seen.missing > _MISCOUNT_SHARE * seen.asked + slack


def _is_new(seen: Counted, others: list[Counted], slack: int) -> bool:
    shorter = [other for other in others if other.asked <= seen.counted]
    return seen.missing > slack and len(shorter) >= _EXACT_TRIALS and not any(other.missing for other in shorter)
