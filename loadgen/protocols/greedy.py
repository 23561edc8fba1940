"""A request with its sampling taken away, so that the same server gives it the same answer."""

import json

import msgspec
from msgspec.structs import replace

from loadgen.model.endpoint import Dialect
from loadgen.model.request import Request
from loadgen.protocols.table import dialect_for, protocol_named


def greedy(request: Request, dialect: Dialect, logprobs: bool = False) -> Request:
    """Of an encoded request. One that is greedy already keeps its bytes."""
    dialect = dialect_for(request, dialect)
    protocol = protocol_named(dialect.api)
    fields = json.loads(request.body or b"{}")
    edited = protocol.greedy(fields, dialect)
    if logprobs:
        edited = edited | protocol.logprob_fields
    if edited == fields:
        return request
    return replace(request, body=msgspec.json.encode(edited))
