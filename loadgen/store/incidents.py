"""An incident's folder: its manifest, its bodies and the end of the server's log."""

import json
import re
from hashlib import blake2b
from itertools import accumulate, pairwise
from pathlib import Path

from loadgen.errors import UsageError
from loadgen.model.failure import Incident, IncidentRequest
from loadgen.model.request import Request
from loadgen.protocols.table import RAW, protocol_named, protocol_of
from loadgen.store.folder import (
    MANIFEST,
    SERVER_LOG,
    bodies_in,
    damaged,
    read_json,
    remove,
    scrubbed,
    write_atomically,
    write_json,
)

_BODY_LIMIT = 64 << 20  # as for --body


def write_incident(folder: Path, incident: Incident, contents: list[bytes], log: list[str], secrets: list[str]) -> None:
    """Safe to call again with more outcomes: the manifest is replaced last, in one step."""
    (folder / "bodies").mkdir(parents=True, exist_ok=True)
    names: dict[bytes, str] = {}
    for request, content in zip(incident.requests, contents, strict=True):
        if content not in names:
            names[content] = _write_body(folder, scrubbed(content, secrets))
        request.body = names[content]
    if log:
        write_atomically(folder / SERVER_LOG, "\n".join(log) + "\n")
    write_json(folder / MANIFEST, incident)
    remove(folder, bodies_in(folder) - set(names.values()))


def _write_body(folder: Path, content: bytes) -> str:
    name = f"bodies/{blake2b(content, digest_size=6).hexdigest()}.json"
    if not (folder / name).exists():
        write_atomically(folder / name, content)
    return name


def read_manifest(folder: Path) -> Incident:
    return read_json(folder / MANIFEST, Incident, "an incident")


def read_incident(folder: Path) -> tuple[Incident, list[Request]]:
    incident = read_manifest(folder)
    family = protocol_named(incident.dialect.api).family
    for stored in incident.requests:
        if stored.api is not None and protocol_named(stored.api).family != family:
            raise damaged(folder, f"it mixes the {stored.api} API with {incident.dialect.api}")
    if not incident.failure.outcome:
        raise damaged(folder, "it names no failure")
    incident.requests = _in_order(incident.requests)
    is_raw = family == RAW.family
    contents = {
        name: _read_body(folder, name, is_raw) for name in dict.fromkeys(stored.body for stored in incident.requests)
    }
    requests = [
        _request(stored, index, contents[stored.body], incident) for index, stored in enumerate(incident.requests)
    ]
    return incident, requests


def _in_order(requests: list[IncidentRequest]) -> list[IncidentRequest]:
    """Wave by wave, and by their times within each. The one that then opens a wave waits."""
    waves = accumulate(int(stored.waits) for stored in requests)
    numbered = sorted(zip(waves, requests, strict=True), key=lambda pair: (pair[0], pair[1].offset_s))
    numbered[0][1].waits = False
    for (earlier, _), (wave, stored) in pairwise(numbered):
        stored.waits = wave != earlier
    return [stored for _, stored in numbered]


def _request(stored: IncidentRequest, index: int, body: bytes, incident: Incident) -> Request:
    return Request(
        index=index,
        kind=stored.kind,
        body=body,
        stream=stored.stream,
        input_tokens=stored.input_tokens,
        output_tokens=stored.output_tokens,
        forced=stored.forced,
        own_text=stored.own_text,
        own_fields=incident.holds_user_prompts,
        estimated=stored.estimated,
        fits=stored.fits,
        api=stored.api,
        read_pause_s=stored.read_pause_s,
        hang_up_tokens=stored.hang_up_tokens,
        hang_up_s=stored.hang_up_s,
        at=stored.offset_s,
        ceiling=incident.concurrency,
        waits=stored.waits,
    )


def _read_body(folder: Path, name: str, is_raw: bool) -> bytes:
    path = folder / name
    # An incident may come from a stranger, and must not make loadgen send this machine's files.
    if not re.fullmatch(r"bodies/[\w-]+\.json", name) or path.resolve().parent != folder.resolve() / "bodies":
        raise damaged(folder, f"the body {name!r} lies outside it")
    try:
        if not path.is_file() or path.stat().st_size > _BODY_LIMIT:
            raise damaged(folder, f"{name} is missing or larger than {_BODY_LIMIT >> 20} MB")
        content = path.read_bytes()
        fields = json.loads(content.decode())
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(folder, f"{name} cannot be read ({error})") from None
    if not isinstance(fields, dict) or not (is_raw or protocol_of(fields)):
        raise damaged(folder, f"{name} is not a request body")
    return content


def check_own_file(path: Path) -> Path:
    """For the same reason, a copy in a run's folder may not be a link."""
    if path.is_symlink():
        raise UsageError(f"{path} is a link, not the file that loadgen wrote.")
    return path
