"""Real Triton's gRPC port, by itself and behind real nginx."""

import shlex
import shutil
from pathlib import Path

import pytest
import trustme

import loadgen
from tests.real.conftest import installed, triton_command
from tests.support import free_port, records, wait_for
from tests.test_grpc import grpc_repro

LENGTHS = {"input_tokens": 32, "output_tokens": 16}
# It ends each connection with GOAWAY at its second call, while that call is still to be answered.
GATEWAY = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
  access_log off;
  {temp}
  server {{ listen 127.0.0.1:{port}; location = /up {{ return 200; }} }}
  server {{
    listen 127.0.0.1:{tls_port} ssl http2;
    ssl_certificate server.pem;
    ssl_certificate_key server.pem;
    keepalive_requests 2;
    if ($http_authorization != "Bearer key-0123456789") {{ return 401; }}
    location / {{ grpc_pass {upstream}; }}
  }}
}}
"""


def command_with_grpc(port, grpc_port, models, repository=None):
    flags = ["--allow-grpc=true", "--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}", "--exit-timeout-secs=1"]
    flags += [f"--load-model={model}" for model in models[1:]]
    return f"{triton_command(port, models[0], repository)} {shlex.join(flags)}"


@pytest.fixture
def triton_grpc(serve):
    def start(*models, repository=None):
        port = free_port()
        serve(command_with_grpc, "/v2/health/ready", port, models, repository)
        return f"grpc://127.0.0.1:{port}"

    return start


@pytest.fixture
def gateway(serve):
    def command(port, tls_port, upstream):
        temp = " ".join(f"{kind}_temp_path temp;" for kind in ("client_body", "proxy", "fastcgi", "scgi", "uwsgi"))
        Path("nginx.conf").write_text(GATEWAY.format(port=port, tls_port=tls_port, upstream=upstream, temp=temp))
        return shlex.join([installed("nginx/nginx"), "-p", str(Path.cwd()), "-c", "nginx.conf", "-e", "stderr"])

    def start(upstream):
        authority = trustme.CA()
        authority.cert_pem.write_to_path("ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("server.pem")
        port = free_port()
        serve(command, "/up", port, upstream)
        return f"grpcs://127.0.0.1:{port}"

    return start


def test_healthy_models_pass_with_the_servers_own_counts(triton_grpc, gateway):
    url = triton_grpc("counting", "ensemble", "ensemble_plain")
    for options in ({"stream": True, "workers": 2}, {"stream": False}):
        summary = loadgen.run(url, model="counting", concurrency=16, requests=32, **options, **LENGTHS)
        assert (summary.verdict, summary.api) == ("passed", "triton-grpc")
        assert bool(summary.totals["ttft_ms"]) == options["stream"]
        counts = {(one["input_tokens"], one["output_tokens"], one["token_source"]) for one in records(summary)}
        assert counts == {(32, 16, "server")}

    unary = loadgen.run(url, model="ensemble_plain", concurrency=2, requests=2, **LENGTHS)
    assert (unary.verdict, {record["output_tokens"] for record in records(unary)}) == ("passed", {16})

    reach = {"model": "ensemble", "cacert": "ca.pem"}
    secure = gateway(url)
    behind = loadgen.run(secure, api_key="key-0123456789", concurrency=4, requests=16, **reach, **LENGTHS)
    assert behind.totals["outcomes"] == {"ok": 16}
    with pytest.raises(loadgen.UsageError, match="refused the credentials"):
        loadgen.run(secure, requests=1, **reach)
    with pytest.raises(loadgen.UsageError, match="--api triton-grpc"):
        loadgen.run(url.removeprefix("grpc://"), requests=1)


def test_capacity8_goes_from_ramp_to_a_reproducer(triton_grpc):
    url = triton_grpc("capacity8")
    ramp = loadgen.ramp(url, rounds=1, out="ramp", **LENGTHS)
    assert (ramp.exit_code, ramp.first_failing_concurrency, ramp.highest_passing_concurrency) == (1, 9, 8)
    assert (ramp.failure["outcome"], ramp.failure["message"]) == ("server_error", "simulated out of memory")

    shrunk = loadgen.shrink("ramp", url, out="small")
    assert (shrunk.exit_code, shrunk.shrunk["requests"], shrunk.confirmed) == (0, 9, True)
    assert grpc_repro("small", url) == 1

    config = shutil.copytree(installed("repo/capacity8"), Path("repo/capacity8")) / "config.pbtxt"
    config.write_text(config.read_text().replace('string_value: "8"', 'string_value: "0"'))
    assert grpc_repro("small", triton_grpc("capacity8", repository="repo")) == 0


def test_a_hang_up_reaches_the_model_and_a_full_queue_is_throttling(triton_grpc):
    url = triton_grpc("decoupled", "queue_full")
    profile = {"requests": [{"input_tokens": 32, "output_tokens": 50, "cancel": {"after_tokens": 2}}]}
    summary = loadgen.run(url, model="decoupled", profile=profile, concurrency=3, requests=3)
    assert summary.totals["outcomes"] == {"cancelled": 3}
    (log,) = Path().glob("server-*.log")
    wait_for(lambda: log.read_text().count("request cancelled") == 3)

    full = loadgen.run(url, model="queue_full", concurrency=6, requests=6, out="full", **LENGTHS)
    assert (full.failure["outcome"], full.failure["status"]) == ("throttled", 503)
