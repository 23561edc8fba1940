"""What a command will send: read and checked before any folder is made or server is touched."""

import math
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path

from msgspec.structs import replace
from pydantic import ValidationError

from loadgen.errors import UsageError
from loadgen.model import Api, Calibration, Json, Request
from loadgen.protocols import bodies
from loadgen.results.fold import Fold
from loadgen.settings import Settings
from loadgen.workload.body import Repeated, body_request, read_body
from loadgen.workload.data.file import DataFile, Head, open_data
from loadgen.workload.data.source import DataSource
from loadgen.workload.profile import Profile
from loadgen.workload.profile_file import DEFAULT, load_profile
from loadgen.workload.synthetic import Synthetic

BODY_COPY = "sent-body.json"
Workload = Synthetic | Repeated | DataSource


@dataclass
class Plan:
    settings: Settings
    profile: Profile | None = None
    body: Request | None = None
    fields: Json = field(default_factory=dict)  # the body, decoded
    data: tuple[DataFile, Head] | None = None
    once: bool = False
    notices: list[str] = field(default_factory=list)

    @property
    def api(self) -> Api | None:
        return bodies.api_of(self.fields)

    def params(self) -> list[Json]:
        """Every set of fields that the user adds to a body."""
        kinds = self.profile.requests if self.profile else []
        return [self.settings.param, bodies.options(self.fields), *({**k.params, **k.vary} for k in kinds)]

    def workload(self, seed: int, calibration: Calibration, models: tuple[str, ...] = ()) -> Workload:
        settings = self.settings
        if self.body:
            return Repeated(self.body)
        if self.profile:
            return Synthetic(self.profile, seed, calibration)
        assert self.data
        return DataSource(
            self.data[0],
            seed,
            calibration,
            settings.output_tokens,
            settings.param,
            () if settings.model else models,
            skip_too_long=settings.too_long == "skip",
            once=self.once,
            speed=settings.speed,
            max_gap=math.inf if settings.max_gap is None else settings.max_gap,
        )

    def next_position(self, fold: Fold, continuing: bool = False) -> int:
        """Where the next trial starts. A file goes on where it was, so that no row is sent twice."""
        if not (self.data or continuing):
            return 0
        # A kill leaves the requests that were in flight out of the journal.
        killed = [tally for tally in fold.trials.values() if not tally.end][-1:]
        return fold.position + sum(t.plan.get("concurrency") or 2 * t.stats.peak_in_flight + 8 for t in killed)

    def stored(self) -> Json:
        if self.body:
            return {"body": BODY_COPY, "digest": blake2b(self.body.body or b"", digest_size=8).hexdigest()}
        if self.profile:
            return {"profile": self.profile.model_dump(mode="json", exclude_defaults=True)}
        assert self.data
        return {"data": str(self.data[0].path.resolve()), "digest": _fingerprint(self.data[0].path)}


def check_fit(workload: Workload) -> None:
    """A file's rows are clipped to fit. A profile that cannot is a mistake."""
    if isinstance(workload, Synthetic):
        workload.check_fit()


def make_plan(settings: Settings, data: str | None = None) -> Plan:
    if settings.body:
        return _with_body(Plan(settings), Path(settings.body).expanduser())
    if path := data or settings.data:
        file, head = open_data(Path(path).expanduser(), settings.skip_bad_rows)
        return Plan(settings, data=(file, head), notices=head.notices)
    lengths = {name: value for name in ("input_tokens", "output_tokens") if (value := getattr(settings, name))}
    if settings.profile or not lengths:
        profile = load_profile(settings.profile or DEFAULT).model_dump(mode="json")
    else:
        profile = {
            "requests": [{"name": "default", "input_tokens": 128, "output_tokens": 32, "vary": {}, "params": {}}]
        }
    for kind in profile["requests"]:
        vary = {key: values for key, values in kind["vary"].items() if key not in settings.param}
        kind |= lengths | {"params": kind["params"] | settings.param, "vary": vary}
    try:
        return Plan(settings, profile=Profile.model_validate(profile))
    except ValidationError as error:
        raise UsageError(f"--param: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None


def stored_plan(settings: Settings, run: Json, folder: Path) -> Plan:
    """The workload of an earlier run, exactly."""
    stored = run.get("workload") or {}
    if "body" in stored:
        if (folder / BODY_COPY).is_symlink():
            raise UsageError(f"{folder / BODY_COPY} is a link, not the file that loadgen wrote.")
        plan = _with_body(Plan(settings), folder / BODY_COPY)
        assert plan.body
        plan.body = replace(plan.body, **{k: stored[k] for k in ("input_tokens", "stream") if k in stored})
        return plan
    if "data" in stored:
        path = Path(str(stored["data"]))
        if not path.is_file() or _fingerprint(path) != stored.get("digest"):
            raise UsageError(f"The run's data file {path} is missing or has changed.", "Put the original back.")
        return Plan(settings, data=open_data(path, skip_bad_rows=True))
    try:
        return Plan(settings, profile=Profile.model_validate(stored.get("profile")))
    except ValidationError:
        hint = "If it has incidents, give one of those: RUN/incidents/001."
        raise UsageError(f"{folder} stores no workload that can be sent again.", hint) from None


def _with_body(plan: Plan, path: Path) -> Plan:
    content, plan.fields = read_body(path)
    plan.body = body_request(content, plan.fields)
    plan.notices.append("--body repeats one prompt, so a prefix cache may make the server look faster.")
    if path.is_file() and len(content) != path.stat().st_size:
        plan.notices.append(f"{path} is not plain UTF-8, which servers need. It was converted, and otherwise left.")
    return plan


def _fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return blake2b(file.read(1 << 20) + str(path.stat().st_size).encode(), digest_size=8).hexdigest()
