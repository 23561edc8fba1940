"""What an error means. Status codes mislead, so its own code and wording come first."""

import json
import re
from typing import Any, NamedTuple

from loadgen.model.record import Record
from loadgen.protocols.limits import Limits, limits_in

_OVERLOAD = re.compile(
    r"maximum queue size|queue is full|queue full|request timeout expired|overloaded|too many requests"
    r"|server (is )?busy|currently busy|maximum pending requests|no slots? available|rate.?limit",
    re.I,
)
_QUOTA = re.compile(
    r"quota|billing|insufficient (credit|balance|funds)|budget has been exceeded"
    r"|(token|call) rate limit|pricing tier|credit balance|(usage|spend(ing)?) limit"
    r"|(requests|tokens) per (min|hour|day)|\b[RT]P[MD]\b",
    re.I,
)
_TOO_LONG = re.compile(
    r"(context|input|prompt|model|sequence|seq)[ _](length|size|window|len\b)|too long|too large"
    r"|exceed_context|max_new_tokens",
    re.I,
)
_UNSUPPORTED = re.compile(
    r"not (yet )?(support|implement|enabled|available)|unsupported|(does|do)n.t support|requires? (the )?--", re.I
)
# The words of an interpreter or a GPU's driver. No server turns a request down with them on purpose.
_INTERNAL = re.compile(
    r"' object (is not|has no|does not|cannot)|unsupported operand|not supported between instances|division by zero"
    r"|index out of (range|bounds)|values to unpack|referenced before assignment|cannot access local variable"
    r"|name '\w+' is not defined|nil pointer dereference|panicked at"
    r"|\b(cuda|cublas|cudnn|nccl|hip)[ _]?(error|out of memory)|illegal memory access|device-side assert",
    re.I,
)
# These are faults only if the request is known to be valid, as a hunt's are. A user's wrong body may raise one.
_EXCEPTION = re.compile(
    r"\b(Key|Index|Attribute|Type|Name|Assertion|Runtime|Recursion|Memory|OutOfMemory|EngineDead)Error\b"
    r"(?!.*unexpected keyword)|bad_alloc|(?i:internal server error)"
)
_READ = 400  # characters of an error. Further on, it may quote the prompt.
_LOADING = re.compile(r"loading|not ready|starting|initiali[sz]ing|warming", re.I)
_UNREADABLE = re.compile(r"parse_error|failed to parse|unable to parse|type_error", re.I)
# TGI gives every error in a stream the status 422, so there only these words tell a refusal.
_INVALID = re.compile(r"validation|invalid_request|bad_?request", re.I)
_BUSY = (429, 503)
_GENERATION_FAILED = 424  # TGI's status for a fault of its engine


class Fault(NamedTuple):
    message: str
    code: int | None = None
    label: str = ""  # the error's own type, or a code that is not a number

    @property
    def words(self) -> str:
        return f"{self.message} {self.label}"


def find_fault(event: Any) -> Fault | None:
    """The error in a decoded event or body, in any of the shapes that servers use."""
    if not isinstance(event, dict):
        return None
    error = event if event.get("object") == "error" else event.get("error")
    if not error:
        return None
    if isinstance(error, dict):
        return _fault(error, error.get("message"), error)
    return _fault(error, error, event)


def _fault(error: Any, message: Any, fields: dict[str, Any]) -> Fault:
    if not (message and isinstance(message, str)):
        message = json.dumps(error, ensure_ascii=False)
    code = str(fields.get("code"))
    label = " ".join(str(fields[key]) for key in ("type", "error_type", "code") if fields.get(key))
    return Fault(message, int(code) if re.fullmatch(r"[45]\d\d", code) else None, label)


def fault_in_body(body: bytes) -> Fault:
    """The error in a body that is known to be one: JSON, SSE-framed JSON, or plain text."""
    text = body.decode(errors="replace").strip()
    framed = re.search(r"^data:(.*)", text, re.M)
    try:
        event = json.loads(framed[1] if framed else text)
    except (ValueError, RecursionError):
        return Fault(text)
    if fault := find_fault(event):
        return fault
    if isinstance(event, dict):
        said = event.get("detail") or event.get("message")
        if isinstance(said, str):
            return Fault(said)
    return Fault(text)


def outcome_of(fault: Fault, status: int, begun: bool = True) -> str:
    """`begun`: some of the answer had come. A stream's 200 is often sent before the request has been looked at."""
    if (fault.code or status) in _BUSY or status == 429 or _OVERLOAD.search(fault.words):
        return "throttled"
    if is_internal(fault.message):  # vLLM gives a TypeError of its own the status 400
        return "server_error"
    if status < 300:
        return "rejected" if not begun and _blames_request(fault) else "server_error"
    code = fault.code or status
    return "server_error" if code >= 500 or code == _GENERATION_FAILED else "rejected"


def _blames_request(fault: Fault) -> bool:
    if fault.code:
        return fault.code < 500 and fault.code != _GENERATION_FAILED
    return bool(_INVALID.search(fault.words))


def is_quota(fault: Fault, status: int) -> bool:
    """An account's allowance ran out, or its key did. That says nothing of the server."""
    code = fault.code or status
    if code in (403, 429):
        return bool(_QUOTA.search(fault.words))
    return code in (401, 402)


def is_internal(message: str) -> bool:
    """True if the error is a fault inside the server, whatever else it says."""
    return bool(_INTERNAL.search(message[:_READ]))


def is_too_long(message: str) -> bool:
    return not is_internal(message) and (bool(_TOO_LONG.search(message)) or limits_in(message) != Limits())


def says_unsupported(message: str) -> bool:
    """True if the error says that the server lacks a feature, or that the request is too long for it."""
    return not is_internal(message) and (bool(_UNSUPPORTED.search(message)) or is_too_long(message))


def is_refusal(record: Record) -> bool:
    """True if the server turned a valid request down on purpose. Some do that with a 500."""
    if record.outcome == "server_error" and not record.output_tokens:
        return says_unsupported(record.said)
    is_exception = _EXCEPTION.search(record.said[:_READ]) and not says_unsupported(record.said)
    return record.outcome == "rejected" and not is_exception


def is_loading(message: str) -> bool:
    return bool(_LOADING.search(message))


def is_unreadable(message: str) -> bool:
    """Triton and llama.cpp answer a body that they cannot read with 500."""
    return bool(_UNREADABLE.search(message))
