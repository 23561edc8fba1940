"""One gRPC call against a scripted HTTP/2 server, and tensors with no socket."""

import asyncio
import json
import ssl
import struct
from unittest.mock import Mock

import httpx
import pytest
import trustme
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.events import RequestReceived, StreamReset
from hyperframe.frame import GoAwayFrame
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen.load.exchange import Exchange, Sender
from loadgen.load.machine import run_loop
from loadgen.model.endpoint import Dialect, Endpoint, Job, Target, Tensor, Timeouts
from loadgen.model.request import Request
from loadgen.net.client import Http
from loadgen.net.connection import Connection
from loadgen.net.grpc import messages
from loadgen.net.grpc.link import GrpcLink
from loadgen.net.grpc.messages import Unsendable, event_of, infer_request
from loadgen.sim.grpc.schema import MESSAGES, read_body, write_response

TENSORS = {
    "text_input": Tensor("BYTES", (-1, 1)),
    "max_tokens": Tensor("INT32", (-1, 1)),
    "stream": Tensor("BOOL", (-1, 1)),
    "temperature": Tensor("FP32", (-1, 1)),
    "stop_words": Tensor("BYTES", (-1, -1)),
}
OPENING = [(":status", "200"), ("content-type", "application/grpc")]


def framed(message):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    return struct.pack(">BI", 0, len(data)) + data


def reply(text=None, error=None, final=False):
    response = None if final is None else write_response({"text_output": text} if text else {}, final)
    return framed(MESSAGES["StreamResponse"](error_message=error, infer_response=response))


def status(code, message=""):
    return [("grpc-status", str(code)), ("grpc-message", message)]


TOKEN, FINAL, OK = reply(" a"), reply(final=True), status(0)
GOOD = [OPENING, TOKEN, TOKEN, FINAL, OK]


class Scripted(asyncio.Protocol):
    """Each call gets the next script, in one write. A list is headers, bytes are data, and a function acts."""

    def __init__(self, scripts, seen):
        self.scripts, self.seen = scripts, seen
        self.h2 = H2Connection(H2Configuration(client_side=False, header_encoding="ascii"))

    def connection_made(self, transport):
        self.transport = transport
        self.h2.initiate_connection()

    def data_received(self, data):
        for event in self.h2.receive_data(data):
            self.seen.append(event)
            if isinstance(event, RequestReceived):
                self.stream = event.stream_id
                self.play(self.scripts.pop(0))
        self.flush()

    def play(self, script):
        for step in script:
            if isinstance(step, list):
                self.h2.send_headers(self.stream, step, end_stream="grpc-status" in dict(step))
            elif isinstance(step, bytes):
                self.h2.send_data(self.stream, step)
            else:
                step(self)

    def flush(self):
        if not self.transport.is_closing():
            self.transport.write(self.h2.data_to_send())

    def close(self):
        self.flush()
        self.transport.close()

    def end(self):
        self.h2.end_stream(self.stream)

    def reset(self, code=ErrorCodes.INTERNAL_ERROR):
        self.h2.reset_stream(self.stream, code)

    def go_away(self):
        self.flush()
        self.transport.write(GoAwayFrame(last_stream_id=self.stream).serialize())


def calls(*scripts, count=1, decoupled=True, prompt="hi", tls=None, target=(), until=RequestReceived, **fields):
    """The records of so many requests in a row, and what the server saw."""
    seen = []

    async def main():
        left = list(scripts)
        server = await asyncio.get_running_loop().create_server(lambda: Scripted(left, seen), "127.0.0.1", 0, ssl=tls)
        base = f"grpc{'s' if tls else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        dialect = Dialect(api="triton-grpc", root="/v2/models/m", tensors=TENSORS, decoupled=decoupled)
        job = Job(
            target=Target(base=base, **dict(target)), endpoint=Endpoint(dialect=dialect), timeouts=Timeouts(total=30)
        )
        sender = Sender(job, Http(job.target), lambda event: None)
        request = Request(index=0, body=json.dumps({"text_input": prompt}).encode(), stream=decoupled, **fields)
        records = [(await Exchange(sender, request).run()).record for _ in range(count)]
        async with asyncio.timeout(30):
            while until and not any(isinstance(event, until) for event in seen):
                await asyncio.sleep(0.01)
        sender.http.close_idle()
        server.close()
        return records

    return run_loop(main), seen


BAD_OUTPUT = MESSAGES["StreamResponse"](
    infer_response={"outputs": [{"name": "text_output", "datatype": "BYTES"}], "raw_output_contents": [b"\x09\0\0\0a"]}
)
ENDINGS = {
    "whole": (GOOD, "ok", None),
    "split anywhere": ([OPENING, TOKEN[:3], b"", TOKEN[3:] + TOKEN + FINAL[:7], FINAL[7:], OK], "ok", None),
    "older than flags": ([OPENING, reply(final=None), TOKEN, reply(final=None), OK], "ok", None),
    "closed right after": ([*GOOD, Scripted.close], "ok", None),
    "graceful GOAWAY": ([OPENING, TOKEN, Scripted.go_away, TOKEN, FINAL, OK], "ok", None),
    "model's error": ([OPENING, reply(error="no memory"), FINAL, OK], "server_error", "no memory"),
    "late error": ([OPENING, TOKEN, reply(error="no memory", final=True), OK], "server_error", "no memory"),
    "error, then a crash": ([OPENING, TOKEN, reply(error="fatal"), Scripted.close], "server_error", "fatal"),
    "refusal": ([OPENING, reply(error="unexpected shape", final=None), OK], "rejected", "unexpected shape"),
    "full queue": ([OPENING, reply(error="Exceeds maximum queue size"), FINAL, OK], "throttled", "queue size"),
    "stopping": ([OPENING, reply(error="Server not ready", final=None), OK], "throttled", "not ready"),
    "no final flag": ([OPENING, TOKEN, OK], "truncated", "before its final response"),
    "nothing": ([OPENING, FINAL, OK], "empty", "no tokens"),
    "crash": ([OPENING, TOKEN, Scripted.close], "disconnected", "before the answer was complete"),
    "crash in a message": ([OPENING, TOKEN[:9], Scripted.close], "disconnected", "before the answer was complete"),
    "crash at once": ([Scripted.close], "disconnected", "before any answer"),
    "reset": ([OPENING, TOKEN, Scripted.reset], "disconnected", "INTERNAL_ERROR"),
    "no status": ([OPENING, TOKEN, Scripted.end], "disconnected", "no status"),
    "late status": ([OPENING, TOKEN, status(13, "caf%C3%A9")], "server_error", "café"),
    "status alone": ([OPENING + status(8)], "throttled", "RESOURCE_EXHAUSTED"),
    "too large": ([OPENING + status(8, "Received message larger than max")], "rejected", "larger than max"),
    "gateway's page": ([[(":status", "502")], b"<html>Bad Gateway", Scripted.end], "server_error", "Bad Gateway"),
    "web page": ([[(":status", "200"), ("content-type", "text/html")], Scripted.end], "malformed", "text/html"),
    "not protobuf": ([OPENING, framed(b"\xff\xff"), OK], "malformed", "not Triton's"),
    "half a message": ([OPENING, TOKEN[:2], OK], "malformed", "middle of a message"),
    "short tensor": ([OPENING, framed(BAD_OUTPUT), FINAL, OK], "malformed", "do not match"),
}


@pytest.mark.parametrize(("script", "outcome", "said"), ENDINGS.values(), ids=ENDINGS)
def test_each_ending_is_named_as_over_http(script, outcome, said):
    (record,), _ = calls(script)
    assert record.outcome == outcome
    assert said in record.error if said else record.error is None


@pytest.mark.parametrize(
    ("script", "outcome", "code"),
    [
        ([OPENING, framed(write_response({"text_output": "a b", "num_output_tokens": 7}, True)), OK], "ok", 200),
        ([OPENING + status(14, "Exceeds maximum queue size")], "throttled", 503),
        ([OPENING + status(13, "no memory")], "server_error", 500),
        ([OPENING + status(3, "bad shape")], "rejected", 400),
    ],
)
def test_a_model_that_is_not_decoupled_gets_the_unary_call(script, outcome, code):
    (record,), seen = calls(script, decoupled=False)
    assert (record.outcome, record.status) == (outcome, code)
    assert record.counted_by_server == (outcome == "ok")
    assert headers_in(seen)[0][":path"] == "/inference.GRPCInferenceService/ModelInfer"


@pytest.mark.parametrize(
    ("kind", "greeting"), [(Connection, b"\0\0\0\4\0\0\0\0\0"), (GrpcLink, b"HTTP/1.1 400 Bad Request\r\n\r\n")]
)
def test_each_kind_of_connection_knows_the_other_kind_of_port(kind, greeting):
    link = kind()
    link.connection_made(Mock())
    link.data_received(greeting)
    assert link.closed and isinstance(link.error, httpx.DecodingError)


def headers_in(seen):
    return [dict(event.headers) for event in seen if isinstance(event, RequestReceived)]


def test_a_hang_up_cancels_the_call():
    (record,), seen = calls([OPENING, TOKEN, TOKEN], hang_up_tokens=2, until=StreamReset)
    assert record.outcome == "cancelled"
    assert [event.error_code for event in seen if isinstance(event, StreamReset)] == [ErrorCodes.CANCEL]


def test_a_connection_is_used_again_until_the_server_retires_it():
    records, _ = calls(GOOD, [Scripted.go_away, *GOOD], GOOD, count=3)
    assert [(record.outcome, record.reused) for record in records] == [("ok", False), ("ok", True), ("ok", False)]
    assert not any(record.resent for record in records)


@pytest.mark.parametrize(
    ("script", "outcome"), [([OPENING + status(3, "no")], "rejected"), ([Scripted.close], "disconnected")]
)
def test_a_request_that_is_still_being_sent_sees_an_early_end(script, outcome):
    (record,), _ = calls(script, prompt="word " * 30_000)  # above the server's window
    assert record.outcome == outcome


def test_tls_and_metadata():
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    pasted = {"authorization": "Bearer k", "host": "inner", "content-type": "application/json", "connection": "close"}
    (record,), seen = calls(GOOD, tls=context, target={"cacert": "ca.pem", "headers": pasted})
    (sent,) = headers_in(seen)
    assert record.outcome == "ok"
    assert (sent["authorization"], sent[":authority"], sent["content-type"]) == (
        "Bearer k",
        "inner",
        "application/grpc",
    )
    assert "triton_grpc_error" not in sent

    (record,), _ = calls(tls=context, until=None)
    assert (record.outcome, "CERTIFICATE_VERIFY_FAILED" in record.error) == ("unreachable", True)


def as_received(body):
    request = infer_request("m", "", json.dumps(body).encode(), TENSORS)
    return MESSAGES["Request"].FromString(request.SerializeToString())


@settings(max_examples=30)
@given(st.text(), st.lists(st.text(), max_size=3), st.integers(0, 2**31 - 1), st.sampled_from([0, False, "", 0.5, -3]))
def test_a_body_arrives_as_it_was_written(prompt, stops, limit, extra):
    body = {"text_input": prompt, "stop_words": stops, "stream": False, "extra": extra}
    request = as_received(body | {"parameters": {"max_tokens": limit, "temperature": 1}})
    arrived = read_body(request, list(TENSORS))
    assert arrived == body | {"max_tokens": limit, "temperature": 1}
    assert type(arrived["extra"]) is type(extra)
    assert [list(tensor.shape) for tensor in request.inputs[:2]] == [[1, 1], [1, len(stops)]]


@pytest.mark.parametrize(
    "fields",
    [
        {"stream": "no"},
        {"max_tokens": True},
        {"max_tokens": 2**31},
        {"text_input": 3},
        {"stop": ["a"]},
        {"seed": 2**63},
    ],
)
def test_a_value_that_does_not_fit_is_named_and_never_bent(fields):
    with pytest.raises(Unsendable, match=next(iter(fields))):
        as_received(fields)


@settings(max_examples=50)
@given(st.sampled_from(["BYTES", "INT32", "BF16", ""]), st.lists(st.binary(max_size=8), max_size=2))
def test_any_output_is_read_or_refused(datatype, contents):
    outputs = [{"name": "text_output", "datatype": datatype}]
    try:
        assert list(event_of(messages.InferResponse(outputs=outputs, raw_output_contents=contents))) == ["text_output"]
    except ValueError as error:
        assert "do not match" in str(error)
