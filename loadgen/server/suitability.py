"""Whether a protocol can carry what the user wants sent."""

from collections.abc import Iterator

from loadgen.model.axis import OUTPUT_TOKENS
from loadgen.model.endpoint import Dialect
from loadgen.model.format import Json
from loadgen.protocols.address import parse_url
from loadgen.protocols.chat_terms import IMAGES
from loadgen.protocols.protocol import Protocol
from loadgen.protocols.table import RAW, protocol_named, protocols_for
from loadgen.report.words import apis
from loadgen.settings.options import Settings
from loadgen.workload.workloads import BodyWorkload, ProfileWorkload, Workload

# Without a place for one of these, a workload tests something else than it says.
_TELLING_FIELDS = ("n", "logprobs", "response_format", "tools", "stop")


def able_to_send(settings: Settings, body: Json) -> list[str]:
    """The protocols that could take this body, the likeliest first."""
    if settings.api == RAW.name:
        return [RAW.name]
    able = protocols_for(body)
    if not able:
        raise apis.unknown_body()
    names = [protocol.name for protocol in able]
    is_named = settings.api or len(parse_url(settings.url).apis) == 1
    if not (is_named or able[0].is_usual or able[0].is_marked(body)):
        raise apis.ambiguous_body(names)
    return names


def check_suits(settings: Settings, workload: Workload, protocol: Protocol) -> None:
    if protocol is RAW and not isinstance(workload, BodyWorkload):
        raise apis.raw_needs_body()
    if protocol.answers_with != "vectors":
        if settings.batch_size:
            raise apis.only_for_embeddings()
    elif settings.batch_size and isinstance(workload, BodyWorkload):
        raise apis.body_is_its_batch()
    elif settings.stream or settings.axis == OUTPUT_TOKENS.name:
        raise apis.embeddings_have_no_answer("--stream" if settings.stream else f"--axis {settings.axis}")


def check_carries(dialect: Dialect, workload: Workload) -> None:
    """A protocol with no place for a profile's tools or images would send the text alone."""
    if not isinstance(workload, ProfileWorkload):
        return
    protocol = protocol_named(dialect.api)
    for kind in workload.profile.written:
        for name, has in (("tools", kind.tools), (IMAGES, kind.images)):
            if has and kind.weight and not protocol.takes(name, dialect):
                raise apis.cannot_carry(name, kind.name, dialect.api)


def unplaced_fields(dialect: Dialect, workload: Workload) -> Iterator[str]:
    protocol = protocol_named(dialect.api)
    if isinstance(workload, BodyWorkload):
        return
    given = {name for fields in workload.params() for name in fields}
    for name in sorted(given):
        if "." in name and name not in dialect.inputs:
            yield apis.dot_is_no_path(name)
    if protocol.chat_fields is None:
        return
    if unplaced := [name for name in _TELLING_FIELDS if name in given and not protocol.takes(name, dialect)]:
        yield apis.no_place_for(unplaced, dialect.api)
