"""Whether streams were held back and delivered in one piece, so that their tokens' times are not the server's."""

from collections.abc import Iterable

from loadgen.model.record import LONG_STREAM, QUICKEST_TOKEN_MS, Record
from loadgen.store.stats import Stats
from loadgen.verdict.lag import Delay

STREAM_MEASURES = ("ttft_ms", "tpot_ms", "itl_ms")
_BUNCHED_SHARE = 0.25  # one gateway of a few may be the only one that buffers


def tokens_take_no_time(preflight: Iterable[Record]) -> bool:
    """The idle server gave a long answer as soon as a short one. So its tokens arrive together by themselves."""
    answers = [(each.latency_ms or 0.0, each.output_tokens or 0) for each in preflight if each.outcome == "ok"]
    short = [answer for answer in answers if answer[1] <= LONG_STREAM // 2]
    if not short:
        return False
    short_ms, few = min(short)  # the first may have met a cold server
    long = [answer for answer in answers if answer[1] >= LONG_STREAM]
    return any(long_ms - short_ms < (many - few) * QUICKEST_TOKEN_MS for long_ms, many in long)


def is_bunched(stats: Stats) -> bool:
    """Enough answers arrived in one piece to spoil the figures, whoever held them."""
    return stats.bunched > 0 and stats.bunched >= _BUNCHED_SHARE * stats.long_streams


def is_buffered(stats: Stats, delay: Delay) -> bool:
    """A client that is held up also finds many tokens waiting, but only for as long as it was held up."""
    return is_bunched(stats) and stats.bunched_wait_s > delay.lost_s * max(1, stats.peak_in_flight)
