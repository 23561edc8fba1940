"""What luck alone can do."""

import math

_ONE_IN_A_THOUSAND = 7  # as a natural logarithm
_RISK = 0.05  # for 95% confidence


def beyond_chance(bad: float, of: int, rate: float) -> bool:
    """More than `rate` allows, by so much that luck does it less than once in a thousand (Chernoff)."""
    expected = of * rate
    if bad <= expected or not expected:
        return bad > expected
    return bad * math.log(bad / expected) - (bad - expected) > _ONE_IN_A_THOUSAND


def is_share_above(seen: float, allowed: float, samples: int) -> bool:
    """The same bound, in the form that is also tight for a large share."""
    if seen <= allowed:
        return False
    surprise = seen * math.log(seen / allowed)
    if seen < 1:
        surprise += (1 - seen) * math.log((1 - seen) / (1 - allowed))
    return samples * surprise > _ONE_IN_A_THOUSAND


def excluded_rate(clean: int) -> float:
    """The failure rate that this many clean requests exclude, with 95% confidence."""
    return 1 - math.pow(_RISK, 1 / clean)
