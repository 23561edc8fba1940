"""How both scripts reach the server."""

from typing import NamedTuple

from loadgen.model.job import Job
from loadgen.protocols.table import protocol_named

_USUAL_PATHS = "(/v1|/v2(/models/.*)?)?(/chat)?(/completions|/models)?/?$"


class Access(NamedTuple):
    known_path: str  # a pattern for what follows a gateway's prefix in a URL
    own_headers: dict[str, str]  # that the protocol needs
    key_headers: list[str]  # that take the bare key
    has_secrets: bool  # headers that the script must be given


def access_of(job: Job) -> Access:
    protocol = protocol_named(job.dialect.api)
    own = protocol.headers(None)
    route = protocol.example_path.removeprefix("/v1")
    return Access(
        known_path=_USUAL_PATHS if protocol.is_usual else f"(/v1)?({route}|/api/generate|/models)?/?$",
        own_headers=own,
        key_headers=[name for name in protocol.headers("key") if name not in own],
        has_secrets=job.target.headers != own,
    )
