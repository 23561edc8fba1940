"""incident.json: the requests around a failure, whole enough to send again elsewhere."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from loadgen.model.endpoint import Calibration, Dialect
from loadgen.model.failure import Failure
from loadgen.model.format import FORMAT, Json
from loadgen.model.traffic import Seen

# An incident may come from a stranger, so its numbers are held to what a run could have written.
_Count = Annotated[int, Meta(ge=0, le=1 << 31)]
_Time = Annotated[float, Meta(ge=0, le=1e9)]


class Witness(NamedTuple):
    """A request that goes into an incident."""

    seen: Seen
    role: str  # failed (the first to), overlap or lead_up


class IncidentRequest(Struct, kw_only=True):
    body: str  # a file in the incident's folder
    offset_s: _Time  # from the start of its wave, where there are several
    waits: bool = False
    api: str | None = None
    role: str = "overlap"
    kind: str = "default"
    stream: bool = False
    input_tokens: _Count = 0
    output_tokens: _Count | None = None
    forced: bool = False
    own_text: bool = False
    estimated: bool = False
    fits: bool = False
    read_pause_s: _Time | None = None
    hang_up_tokens: _Count | None = None
    hang_up_s: _Time | None = None
    outcome: str | None = None  # null while it is still in flight
    error: str | None = None
    ttft_ms: float | None = None
    latency_ms: float | None = None


class IncidentFailure(Failure, kw_only=True):
    offset_s: float | None = None  # from the incident's first request


class Incident(Struct, kw_only=True):
    format: int = FORMAT
    loadgen: str = ""
    started: str = ""
    failure: IncidentFailure
    signatures: list[str] = []  # of the errors that counted
    dialect: Dialect
    calibration: Calibration
    seed: int = 0
    judging: Json = {}  # the user's options, parsed again as any others are
    concurrency: Annotated[int, Meta(ge=1)] | None = None
    holds_user_prompts: bool = False
    notice: str | None = None
    complete: bool = True  # false if overlapping requests were lost to the size limit
    requests: Annotated[list[IncidentRequest], Meta(min_length=1)]
