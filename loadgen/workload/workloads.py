"""What a command sends: a profile, one body, or a file of rows. Each is read before any server is touched."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from pathlib import Path

import msgspec

from loadgen.model.endpoint import Calibration, Dialect, Endpoint
from loadgen.model.format import Json
from loadgen.model.request import Request, Source
from loadgen.model.run import StoredWorkload
from loadgen.protocols import bodies
from loadgen.workload.body import Repeated, with_params
from loadgen.workload.data.file import DataFile, Head
from loadgen.workload.data.source import DataSource
from loadgen.workload.lengths import Length
from loadgen.workload.profile import BodyKind, Profile
from loadgen.workload.synthetic import Synthetic

# In a run's folder. A body is always copied, and the others when they were given with no file.
BODY_COPY = "sent-body.json"
CURL_COPY = "curl-body.json"  # before any --param
DATA_COPY = "sent-data.jsonl"
PROFILE_COPY = "sent-profile.json"
_SAMPLE_INDEX = 10**6  # well clear of the controls' indexes
_GAUGE_INDEX = 2 * _SAMPLE_INDEX
_FINGERPRINTED = 1 << 20  # a trace may be gigabytes, so only its start and its size are looked at


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    notices: tuple[str, ...] = ()

    @abstractmethod
    def source(self, seed: int, endpoint: Endpoint) -> Source: ...

    @abstractmethod
    def samples(self, seed: int, endpoint: Endpoint) -> list[Request]:
        """For preflight."""

    @abstractmethod
    def params(self) -> list[Json]:
        """Every set of fields that the user adds to a body."""

    @abstractmethod
    def stored(self, folder: Path) -> StoredWorkload: ...

    def gauges(self, seed: int, endpoint: Endpoint) -> dict[str, Request]:
        """For preflight: requests that each add one thing to a text, by the name that its cost is kept under."""
        return {}

    def own_bodies(self) -> list[Json]:
        """Those that stand among other requests, and so decide how all are sent."""
        return []

    def copies(self) -> dict[str, bytes]:
        """The files that its run must hold, by name."""
        return {}

    @property
    def window(self) -> int | None:
        return None

    def check_fit(self, seed: int, calibration: Calibration) -> None:
        """Refuses lengths that cannot be meant for this window."""
        return None

    def shortest_prompt(self, window: int) -> float:
        return math.inf

    def longest_answer(self, window: int) -> int:
        """0 where it is not known beforehand."""
        return 0


@dataclass(frozen=True)
class ProfileWorkload(Workload):
    profile: Profile

    def source(self, seed: int, endpoint: Endpoint) -> Synthetic:
        return Synthetic(self.profile, seed, endpoint.calibration, endpoint.dialect)

    def samples(self, seed: int, endpoint: Endpoint) -> list[Request]:
        return self.source(seed, endpoint).samples(_SAMPLE_INDEX)

    def params(self) -> list[Json]:
        own = [bodies.options(kind.body.fields) | kind.params | kind.vary for kind in self.profile.bodies]
        return [{**kind.params, **kind.vary} for kind in self.profile.written] + own

    def gauges(self, seed: int, endpoint: Endpoint) -> dict[str, Request]:
        return self.source(seed, endpoint).gauges(_GAUGE_INDEX)

    def own_bodies(self) -> list[Json]:
        return [kind.body.fields | kind.params for kind in self.profile.bodies if kind.weight]

    def copies(self) -> dict[str, bytes]:
        kinds = enumerate(self.profile.requests)
        return {kind_copy(place): kind.body.content for place, kind in kinds if isinstance(kind, BodyKind)}

    def stored(self, folder: Path) -> StoredWorkload:
        profile = self.profile.model_dump(mode="json", exclude_defaults=True)
        digest = _digest(json.dumps(profile["requests"]).encode()) if self.profile.bodies else None
        for place, kind in enumerate(profile["requests"]):
            if "body" in kind:
                kind["body"] = kind_copy(place)
        return StoredWorkload(profile=profile, digest=digest)

    @property
    def window(self) -> int | None:
        return self.profile.context_window

    def check_fit(self, seed: int, calibration: Calibration) -> None:
        Synthetic(self.profile, seed, calibration).check_fit()

    def shortest_prompt(self, window: int) -> float:
        return min((kind.input_tokens.bounds(window)[0] for kind in self.profile.written), default=math.inf)

    def longest_answer(self, window: int) -> int:
        return max((kind.output_tokens.longest(window) for kind in self.profile.written), default=0)


@dataclass(frozen=True)
class BodyWorkload(Workload):
    request: Request
    fields: Json  # the body, decoded

    def source(self, seed: int, endpoint: Endpoint) -> Source:
        return Repeated(self.request)

    def samples(self, seed: int, endpoint: Endpoint) -> list[Request]:
        return [self.request]

    def params(self) -> list[Json]:
        return [bodies.options(self.fields)]

    def stored(self, folder: Path) -> StoredWorkload:
        request = self.request
        digest = _digest(request.body or b"")
        return StoredWorkload(body=BODY_COPY, digest=digest, input_tokens=request.input_tokens, stream=request.stream)

    def varied(self, params: Json, dialect: Dialect) -> "BodyWorkload":
        request = with_params(self.request, params, dialect)
        return replace(self, request=request, fields=json.loads(request.body or b"{}"))

    def but(self, **changes: object) -> "BodyWorkload":
        """With what preflight learned of the request. Its bytes stay."""
        return replace(self, request=msgspec.structs.replace(self.request, **changes))


@dataclass(frozen=True)
class DataWorkload(Workload):
    """Its rows are clipped to fit the window, so it always fits."""

    file: DataFile
    head: Head
    output_tokens: Length | None = None
    extra_params: Json = field(default_factory=dict)
    own_models: bool = True  # a row keeps its model, if the server lists it
    skip_too_long: bool = False
    once: bool = False
    speed: float = 1.0
    max_gap: float = math.inf

    def source(self, seed: int, endpoint: Endpoint) -> DataSource:
        return DataSource(
            self.file,
            seed,
            endpoint.calibration,
            self.output_tokens,
            self.extra_params,
            endpoint.models if self.own_models else (),
            skip_too_long=self.skip_too_long,
            once=self.once,
            speed=self.speed,
            max_gap=self.max_gap,
        )

    def samples(self, seed: int, endpoint: Endpoint) -> list[Request]:
        return self.source(seed, endpoint).samples(_SAMPLE_INDEX)

    def params(self) -> list[Json]:
        return [self.extra_params]

    def stored(self, folder: Path) -> StoredWorkload:
        if path := self.file.path:
            return StoredWorkload(data=str(path.resolve()), digest=fingerprint(path))
        return StoredWorkload(data=DATA_COPY, digest=fingerprint(folder / DATA_COPY))

    def ran_out(self, position: int) -> bool:
        return self.head.whole and not self.once and position > self.head.rows


def kind_copy(place: int) -> str:
    """The file in a run's folder with the body of a profile's kind."""
    return f"sent-body-{place + 1}.json"


def as_objects(rows: list[object]) -> list[object]:
    """A text by itself is a prompt."""
    return [{"prompt": row} if isinstance(row, str) else row for row in rows]


def as_lines(rows: list[object]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in as_objects(rows)).encode()


def fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return _digest(file.read(_FINGERPRINTED) + str(path.stat().st_size).encode())


def _digest(content: bytes) -> str:
    return blake2b(content, digest_size=8).hexdigest()
