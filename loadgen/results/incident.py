"""An incident on disk: the requests around a failure, whole enough to send again elsewhere."""

import json
import math
import re
from hashlib import blake2b
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from loadgen.errors import UsageError
from loadgen.model import FORMAT, Calibration, Dialect, Json, Record, Request
from loadgen.protocols import bodies
from loadgen.results.journal import read_json, write_atomically, write_json
from loadgen.text import REDACTED

MANIFEST = "incident.json"
OWN_PROMPTS = "This incident holds your own prompts. Read bodies/ before you share it."
_BODY_LIMIT = 64 << 20
_Count = Annotated[int, Meta(ge=0, le=1 << 31)]
_Time = Annotated[float, Meta(ge=0, le=1e9)]


class Entry(Struct, kw_only=True):
    """One request. `role` is failed (the first to), overlap or lead_up."""

    body: str  # a file in the incident's folder
    offset_s: _Time
    role: str = "overlap"
    kind: str = "default"
    stream: bool = False
    input_tokens: _Count = 0
    output_tokens: _Count | None = None
    forced: bool = False
    own_text: bool = False
    hang_up_tokens: _Count | None = None
    hang_up_s: _Time | None = None
    outcome: str | None = None  # null while it is still in flight
    error: str | None = None
    ttft_ms: float | None = None
    latency_ms: float | None = None


class Incident(Struct, kw_only=True):
    format: int = FORMAT
    loadgen: str = ""
    started: str = ""
    failure: Json
    signatures: list[str] = []  # of the errors that counted
    dialect: Dialect
    calibration: Calibration
    seed: int = 0
    judging: Json = {}
    concurrency: Annotated[int, Meta(ge=1)] | None = None
    holds_user_prompts: bool = False
    notice: str | None = None
    complete: bool = True  # false if overlapping requests were lost to the size limit
    requests: Annotated[list[Entry], Meta(min_length=1)]


class Seen(Struct):
    """A request that was sent, and its record once it has ended."""

    request: Request
    start_s: float
    record: Record | None = None

    @property
    def end_s(self) -> float:
        return self.record.end_s if self.record else math.inf


def entry_of(seen: Seen, role: str, origin: float) -> Entry:
    request, record = seen.request, seen.record
    return Entry(
        body="",
        offset_s=round(max(0.0, seen.start_s - origin), 4),
        role=role,
        kind=request.kind,
        stream=bool(request.stream),
        input_tokens=(record.input_tokens if record else 0) or request.input_tokens,
        output_tokens=request.output_tokens,
        forced=request.forced,
        own_text=request.own_text or request.kind == "body",
        hang_up_tokens=request.hang_up_tokens,
        hang_up_s=request.hang_up_s,
        outcome=record.outcome if record else None,
        error=record.error if record else None,
        ttft_ms=record.ttft_ms if record else None,
        latency_ms=record.latency_ms if record else None,
    )


def scrub_body(content: bytes, secrets: list[str]) -> bytes:
    for secret in secrets:
        if len(secret) >= 10:  # a shorter one may be an ordinary word of a prompt
            content = content.replace(secret.encode(), REDACTED.encode())
    return content


def write_incident(folder: Path, incident: Incident, contents: list[bytes], log: list[str], secrets: list[str]) -> None:
    """Safe to call again with more outcomes: the manifest is replaced last, in one step."""
    (folder / "bodies").mkdir(parents=True, exist_ok=True)
    names: dict[bytes, str] = {}
    for entry, content in zip(incident.requests, contents, strict=True):
        if content not in names:
            clean = scrub_body(content, secrets)
            names[content] = f"bodies/{blake2b(clean, digest_size=6).hexdigest()}.json"
            if not (folder / names[content]).exists():
                write_atomically(folder / names[content], clean)
        entry.body = names[content]
    incident.holds_user_prompts = any(entry.own_text for entry in incident.requests)
    incident.notice = OWN_PROMPTS if incident.holds_user_prompts else None
    if log:
        write_atomically(folder / "server.log", "\n".join(log) + "\n")
    write_json(folder / MANIFEST, incident)
    for stale in {f"bodies/{path.name}" for path in (folder / "bodies").iterdir()} - set(names.values()):
        (folder / stale).unlink()


def read_manifest(folder: Path) -> Incident:
    try:
        return msgspec.convert(read_json(folder / MANIFEST, "an incident"), Incident)
    except msgspec.ValidationError as error:
        raise _damaged(folder, str(error)) from None


def read_incident(folder: Path) -> tuple[Incident, list[Request]]:
    incident, contents = read_manifest(folder), dict[str, bytes]()
    if not isinstance(incident.failure.get("outcome"), str):
        raise _damaged(folder, "it names no failure")
    incident.requests.sort(key=lambda entry: entry.offset_s)
    requests = []
    for index, entry in enumerate(incident.requests):
        if entry.body not in contents:
            contents[entry.body] = _read_body(folder, entry.body)
        shared = {name: getattr(entry, name) for name in set(Entry.__struct_fields__) & set(Request.__struct_fields__)}
        shared["body"] = contents[entry.body]
        requests.append(Request(index=index, at=entry.offset_s, ceiling=incident.concurrency, **shared))
    return incident, requests


def _read_body(folder: Path, name: str) -> bytes:
    path = folder / name
    # An incident may come from a stranger, and must not make loadgen send this machine's files.
    if not re.fullmatch(r"bodies/[\w-]+\.json", name) or path.resolve().parent != folder.resolve() / "bodies":
        raise _damaged(folder, f"the body {name!r} lies outside it")
    try:
        if not path.is_file() or path.stat().st_size > _BODY_LIMIT:
            raise _damaged(folder, f"{name} is missing or larger than {_BODY_LIMIT >> 20} MB")
        content = path.read_bytes()
        fields = json.loads(content.decode())
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(folder, f"{name} cannot be read ({error})") from None
    if not isinstance(fields, dict) or not bodies.api_of(fields):
        raise _damaged(folder, f"{name} is not a request body")
    return content


def _damaged(folder: Path, why: str) -> UsageError:
    return UsageError(f"The incident {folder} is damaged: {why}.", "Copy the whole folder again, with bodies/.")
