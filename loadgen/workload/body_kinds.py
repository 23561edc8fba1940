"""The requests of a profile's kinds that are a user's own bodies."""

import json

from msgspec.structs import replace

from loadgen.model.endpoint import Calibration, Dialect
from loadgen.model.format import Json
from loadgen.model.request import Request
from loadgen.protocols.bodies import is_streamed
from loadgen.protocols.table import protocol_named
from loadgen.workload.body import body_request, with_params
from loadgen.workload.profile import BodyKind

_KEPT_BYTES = 64 << 20  # of changed bodies. Writing one again takes as long as parsing it.


def body_key(kind: str) -> str:
    """The name under which the server's count of its prompt is kept."""
    return f"body/{kind}"


class BodyKinds:
    def __init__(self, calibration: Calibration, dialect: Dialect | None) -> None:
        self._counts = calibration.measured
        self._dialect = dialect
        self._unchanged: dict[str, Request] = {}  # by kind
        self._changed: dict[tuple[str, str], Request] = {}  # by kind and drawn values
        self._room = _KEPT_BYTES

    def request(self, index: int, kind: BodyKind, varied: Json) -> Request:
        key = kind.name, json.dumps(varied)
        request = self._changed.get(key)
        if request is None:
            request = with_params(self._as_written(kind), kind.params | varied, self._dialect)
            request = replace(request, stream=self._streams(request))
            self._room -= len(request.body or b"")
            if self._room >= 0:
                self._changed[key] = request
        return replace(request, index=index)

    def _streams(self, request: Request) -> bool:
        if self._dialect is None:
            return bool(request.stream)
        unasked = protocol_named(self._dialect.api).streams_unasked
        return is_streamed(json.loads(request.body or b"{}"), unasked) and not self._dialect.batch_size

    def _as_written(self, kind: BodyKind) -> Request:
        if kind.name not in self._unchanged:
            request = body_request(kind.body.content, kind.body.fields)
            counted = self._counts.get(body_key(kind.name))
            self._unchanged[kind.name] = replace(
                request, kind=kind.name, own_text=True, input_tokens=counted or request.input_tokens, fits=bool(counted)
            )
        return self._unchanged[kind.name]
