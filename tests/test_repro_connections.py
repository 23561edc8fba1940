"""How a repro.py reaches the server: through a proxy, and over gRPC."""

import base64

import pytest
from msgspec.structs import replace

from loadgen.model.endpoint import Dialect, Endpoint, Target, Tensor, Timeouts
from loadgen.model.failure import Failure
from loadgen.model.request import Request
from loadgen.protocols.bodies import encode
from loadgen.repro.case import Reproducer
from tests.support import TOGETHER, free_port, repro
from tests.test_repro_cases import BOOM, CRASH, GARBAGE, JOB, ask, repro_with_packages, write

TENSORS = {
    "text_input": Tensor("BYTES", (-1, 1)),
    "max_tokens": Tensor("INT32", (-1, 1)),
    "stream": Tensor("BOOL", (-1, 1)),
}
TRITON = Dialect(api="triton-grpc", model="ensemble", inputs=dict.fromkeys(TENSORS, True), tensors=TENSORS)
OVER_GRPC = replace(JOB, target=Target(base="grpc://host"), endpoint=Endpoint(dialect=TRITON))


@pytest.fixture(autouse=True)
def one_attempt(monkeypatch):
    monkeypatch.setattr(Reproducer, "attempts", 1)


def test_a_script_goes_through_the_proxy_with_both_logins(mock, monkeypatch):
    write([ask(1)], BOOM)
    proxy, server = mock(always=True), mock()
    monkeypatch.setenv("LOADGEN_PROXY", proxy.url.replace("//", "//a:b@"))
    assert repro("found", server.url.replace("//", "//c:d%40@") + "?k=v") == 0
    call = proxy.calls[0]
    assert (call.path, server.calls) == (f"{server.url}/v1/chat/completions?k=v", [])
    logins = [base64.b64decode(call.headers[name].split()[1]) for name in ("proxy-authorization", "authorization")]
    assert logins == [b"a:b", b"c:d@"]


def generate(number, **fields):
    messages = [{"role": "user", "content": f"count from {number}"}]
    return encode(Request(index=number, messages=messages, **{"output_tokens": 16} | fields), TRITON)


@pytest.mark.parametrize(
    ("fault", "case", "failure"),
    [
        ("cancel=1:exit", [generate(1, output_tokens=2000, hang_up_tokens=2)], CRASH),
        ("in-flight=1:hang", [generate(1), generate(2)], Failure(outcome="timeout", message="no first token")),
        ("in-flight=1:drop", [generate(1), generate(2)], replace(CRASH, server_after="recovered")),
        ("in-flight=1:garbage", [generate(1), generate(2)], GARBAGE),
    ],
    ids=["crash", "hang", "drop", "wrong answer"],
)
def test_a_grpc_script_shows_each_kind_of_failure(sim, fault, case, failure):
    def exit_code(faults, first_token_s):
        job = replace(OVER_GRPC, timeouts=Timeouts(first_token=first_token_s))
        write(case, failure, job, wrong_request=1 if failure.check else None)
        port = free_port()
        sim(*faults, grpc_port=port, **TOGETHER | {"tpot_ms": 2})
        return repro_with_packages("found", f"grpc://127.0.0.1:{port}")

    assert (exit_code([fault], 0.5 if "hang" in fault else 20), exit_code([], 20)) == (1, 0)
