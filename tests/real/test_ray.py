"""A two-node Ray cluster. Ray looks up outside addresses, so all of it runs in namespaces with no route out."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import psutil
import pytest

from tests.support import LOADGEN, TINY_FLAGS, TOGETHER_FOR_SHRINK, has_lines, lines, sim_command, wait_for

HEAD, NODE = "10.77.0.1", "10.77.0.2"
RAY = ["--ray", f"{HEAD}:6379", "--workers", "2"]
ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
CLOCK_SHIFT_S = 5000


def succeeds(*words):
    return bool(shutil.which(words[0])) and subprocess.run(words, capture_output=True).returncode == 0


class Cluster:
    def __init__(self, stack):
        self.spaces = {host: f"loadgen-{os.getpid()}-{n}" for n, host in enumerate((HEAD, NODE))}
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray")))  # short, for sockets
        self.head_only = self.folder / "head-only"
        self.shifted = succeeds("unshare", "--time", "--fork", "true")
        self._stack, self._ports = stack, count(8000)

    def start(self, host, *words, **options):
        words = ["ip", "netns", "exec", self.spaces[host], *map(str, words)]
        return subprocess.Popen(words, env=os.environ | ENVIRONMENT, text=True, **options)

    def processes(self, host):
        found = subprocess.run(["ip", "netns", "pids", self.spaces[host]], capture_output=True, text=True)
        for pid in found.stdout.split():
            with suppress(psutil.NoSuchProcess):
                yield psutil.Process(int(pid))

    def connect(self):
        for host, space in self.spaces.items():
            if not succeeds("ip", "netns", "add", space):
                pytest.skip("network namespaces cannot be made here: that needs iproute2 and root")
            self._stack.callback(self._remove, host)
        head, node = self.spaces.values()
        commands = [f"link add wire netns {head} type veth peer name wire netns {node}"]
        for host, space in self.spaces.items():
            commands += [f"-n {space} {rest}" for rest in (f"addr add {host}/30 dev wire", "link set wire up")]
            commands.append(f"-n {space} link set lo up")
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        for space in self.spaces.values():
            assert not subprocess.check_output(["ip", "-n", space, "route", "show", "default"])

    def _remove(self, host):
        for process in self.processes(host):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        subprocess.run(["ip", "netns", "delete", self.spaces[host]], check=True)

    def start_ray(self):
        ray = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=1", "--disable-usage-stats"]
        ray += ["--object-store-memory=80000000", f"--plasma-directory={self.folder}"]
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self.folder}"]
        assert self.start(HEAD, *ray, *head, f"--node-ip-address={HEAD}").wait(120) == 0
        # Like another machine, the second node has its own clock and cannot see the first one's files.
        self.head_only.mkdir()
        node = shlex.join(map(str, [*ray, f"--address={HEAD}:6379", f"--node-ip-address={NODE}"]))
        clock = ["unshare", "--time", f"--monotonic={CLOCK_SHIFT_S}", "--fork"] if self.shifted else []
        script = f"mount -t tmpfs none {self.head_only} && {node}"
        assert self.start(NODE, *clock, "sh", "-c", script).wait(120) == 0

    def sim(self, *faults, **flags):
        """Its URL. What it is sent goes to seen.jsonl, and who connected to peers.txt."""
        port = next(self._ports)
        with open("peers.txt", "w") as peers:
            self.start(HEAD, sys.executable, Path(__file__).with_name("relay.py"), HEAD, port, stdout=peers)
        command = sim_command(port, faults, flags | {"log": Path("seen.jsonl").resolve()})
        self.start(HEAD, *command, stdout=subprocess.PIPE).stdout.readline()
        return f"{HEAD}:{port}"

    def loadgen(self, *words):
        return self.start(HEAD, *LOADGEN, *words, "--json", "--wait-ready", "10s", stdout=subprocess.PIPE)

    def summary(self, *words):
        return json.loads(self.loadgen(*words).communicate(timeout=200)[0])

    def busy(self):
        process = self.loadgen("run", self.sim(), "-c", 4, "--duration", "100s", "--out", "run", *RAY, *TINY_FLAGS)
        wait_for(has_lines("run/requests.jsonl", 20), 90)
        return process


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        cluster = Cluster(stack)
        cluster.connect()
        cluster.start_ray()
        yield cluster


def test_the_same_bug_gives_the_same_level_and_shrinks(cluster):
    # The barrier cannot see a connection that the relay has yet to pass on, so the first token waits as well.
    url = cluster.sim("in-flight=4:error", **TOGETHER_FOR_SHRINK | {"ttft_ms": 250})
    summary = cluster.summary("ramp", url, "--levels", "4,6", "--rounds", 1, "--out", "run", *RAY, *TINY_FLAGS)
    assert (summary["first_failing_concurrency"], summary["failure"]["in_flight"]) == (5, 5)
    assert set(Path("peers.txt").read_text().split()) == {HEAD, NODE}

    [workers] = [event for event in lines("run/events.jsonl") if event["event"] == "workers"]
    assert sorted(workers["clock_offsets_s"]) == pytest.approx([0, CLOCK_SHIFT_S * cluster.shifted], abs=0.05)
    starts = [record["start_s"] for record in lines("run/requests.jsonl") if record["trial"] == 2]
    assert (len(starts), max(starts) - min(starts) < 0.2) == (6, True)
    assert cluster.summary("shrink", "run", url)["shrunk"]["requests"] == 5


def test_a_data_file_is_sent_along(cluster):
    prompts = [f"prompt number {n}" for n in range(10)]
    (data := cluster.head_only / "prompts.txt").write_text("\n".join(prompts))
    summary = cluster.summary("run", cluster.sim(), "--data", data, "-c", 2, "--output-tokens", 4, *RAY)
    sent = [json.loads(row["body"])["messages"][0]["content"] for row in lines("seen.jsonl")]
    assert (summary["verdict"], sorted(text for text in sent if text in prompts)) == ("passed", prompts)
    assert NODE in Path("peers.txt").read_text()


def test_workers_stop_sending_when_the_coordinator_is_killed(cluster):
    cluster.busy().kill()
    time.sleep(5)
    before = Path("seen.jsonl").stat().st_size
    time.sleep(1.5)
    assert Path("seen.jsonl").stat().st_size == before


def test_a_lost_worker_is_never_the_servers_failure(cluster):
    process = cluster.busy()
    [worker] = [found for found in cluster.processes(NODE) if "ray::Worker" in "".join(found.cmdline()[:1])]
    worker.kill()
    summary = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, summary["stop_reason"], summary["failure"]) == (3, "worker_lost", None)


def test_more_workers_than_free_cpus_is_refused_at_once(cluster):
    summary = cluster.summary("run", cluster.sim(), "-c", 8, *RAY[:2], "--workers", 8, *TINY_FLAGS)
    assert (summary["exit_code"], "has 2 CPUs" in summary["message"]) == (3, True)


def test_a_wrong_address_is_reported(cluster):
    summary = cluster.summary("run", cluster.sim(), "-c", 2, "--ray", f"{HEAD}:6378", *TINY_FLAGS)
    assert (summary["exit_code"], "Cannot join the Ray cluster" in summary["message"]) == (3, True)
