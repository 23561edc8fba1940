"""Why a request that failed says nothing against the server."""

from loadgen.model.endpoint import Calibration
from loadgen.model.request import Request
from loadgen.protocols.faults import is_too_long
from loadgen.protocols.limits import limits_in, numbers_in
from loadgen.protocols.reader import Ending, Reader

_MISCOUNT = 1.1  # a server that counts a synthetic prompt further above our count than this is counting something else


def excuse_for(reader: Reader, ending: Ending, slow: bool, calibration: Calibration) -> str | None:
    """`slow`: it timed out on a server that kept working."""
    if ending.outcome == "timeout":
        return "slow" if slow else None
    if reader.hit_quota():
        return "quota"
    if ending.outcome == "rejected" and _was_too_long(reader.request, ending.error or "", calibration):
        return "too_long"
    return None


def _was_too_long(request: Request, error: str, calibration: Calibration) -> bool:
    """An error that cites a limit which this request keeps is not excused: the mixed-batch bug looks like that."""
    if not is_too_long(error):
        return False
    if (request.own_text or request.estimated) and not request.fits:
        return _was_underestimated(request, error, calibration)
    if calibration.window_known:
        may_be_off = calibration.margin > 0 and not calibration.word_costs
        return may_be_off and overshoot(request, error, calibration) > 0
    # Preflight cannot meet a window that only a later turn or a longer answer reaches.
    window = limits_in(error).window
    return window is not None and 0 < calibration.proven_tokens <= window < request.tokens


def overshoot(request: Request, error: str, calibration: Calibration) -> int:
    """How far past the window a request went that was built to fit, by the count in its refusal."""
    window = calibration.window
    if limits_in(error).window != window or request.tokens > window:
        return 0
    counts = [number for number in numbers_in(error) if window < number <= request.tokens * _MISCOUNT]
    return min(counts, default=window) - window


def _was_underestimated(request: Request, error: str, calibration: Calibration) -> bool:
    """The length of a user's own text is a guess, as is that of tools and images."""
    if not calibration.window_known:
        return True
    most = len(request.body or b"")  # no token is shorter than a byte
    if calibration.max_prompt and limits_in(error).prompt:
        return most > calibration.max_prompt
    return str(calibration.window) in error and most + request.answer_tokens > calibration.window
