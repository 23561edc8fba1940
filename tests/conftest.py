import subprocess
from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.support import LOADGEN, Mock, Sim

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOADGEN_API_KEY", raising=False)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def sim(tmp_path_factory, cleanup):
    def start(*faults, **flags):
        server = Sim(tmp_path_factory.mktemp("sim") / "seen.jsonl", faults, flags)
        cleanup.callback(server.close)
        return server

    return start


@pytest.fixture
def mock(cleanup):
    def start(*arguments, **options):
        server = Mock(*arguments, **options)
        cleanup.callback(server.close)
        return server

    return start


@pytest.fixture
def spawn(cleanup):
    """Start loadgen in the background."""

    def start(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        process = cleanup.enter_context(subprocess.Popen([*LOADGEN, *map(str, arguments)], **options))
        cleanup.callback(process.kill)
        return process

    return start
