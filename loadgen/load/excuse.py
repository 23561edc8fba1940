"""Why a request that failed says nothing against the server."""

from loadgen.model.endpoint import Calibration
from loadgen.model.request import Request
from loadgen.protocols.faults import is_too_long
from loadgen.protocols.reader import Ending, Reader


def excuse_for(reader: Reader, ending: Ending, slow: bool, calibration: Calibration) -> str | None:
    """`slow`: it timed out on a server that kept working."""
    if ending.outcome == "timeout":
        return "slow" if slow else None
    if reader.hit_quota():
        return "quota"
    if ending.outcome == "rejected" and _was_underestimated(reader.request, ending.error or "", calibration):
        return "too_long"
    return None


def _was_underestimated(request: Request, error: str, calibration: Calibration) -> bool:
    """The length of a user's own text is a guess.

    An error that cites some other limit than the window is not excused: the mixed-batch bug looks like that.
    """
    if not (request.own_text and is_too_long(error)):
        return False
    if not calibration.window_known:
        return True
    most = len(request.body or b"") + request.answer_tokens  # no token is shorter than a byte
    return str(calibration.window) in error and most > calibration.window
