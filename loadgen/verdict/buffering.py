"""Whether streams were held back and delivered in one piece, so that their tokens' times are not the server's."""

from loadgen.store.stats import Stats
from loadgen.verdict.lag import Delay

STREAM_MEASURES = ("ttft_ms", "tpot_ms", "itl_ms")
_BUNCHED_SHARE = 0.25  # one gateway of a few may be the only one that buffers


def is_bunched(stats: Stats) -> bool:
    """Enough answers arrived in one piece to spoil the figures, whoever held them."""
    return stats.bunched > 0 and stats.bunched >= _BUNCHED_SHARE * stats.long_streams


def is_buffered(stats: Stats, delay: Delay) -> bool:
    """A client that is held up also finds many tokens waiting, but only for as long as it was held up."""
    return is_bunched(stats) and stats.bunched_wait_s > delay.lost_s * max(1, stats.peak_in_flight)
