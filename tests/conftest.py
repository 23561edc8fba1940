import gc
import subprocess
from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.support import LOADGEN, Fork, Mock, Sim

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each pass of the collector goes through all that was imported


@pytest.fixture(scope="session")
def empty_plotly(tmp_path_factory):
    package = tmp_path_factory.mktemp("plotly")
    (package / "package_data").mkdir()
    (package / "package_data" / "plotly.min.js").touch()
    return package


@pytest.fixture(autouse=True)
def light_pages(request, monkeypatch, empty_plotly):
    """Embedding Plotly's 5 MB is half the cost of a small run. It stays where a test may look at the page."""
    if request.path.parent.name != "real" and not any(word in request.path.name for word in ("report", "page")):
        monkeypatch.setattr("loadgen.report.html.files", lambda _: empty_plotly)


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
def fork(cleanup):
    """Start loadgen in the background."""
    return lambda *arguments: cleanup.enter_context(Fork(arguments))


@pytest.fixture
def spawn(cleanup):
    """The same in a new interpreter, for a test of its streams or of how the interpreter ends."""

    def start(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        process = cleanup.enter_context(subprocess.Popen([*LOADGEN, *map(str, arguments)], **options))
        cleanup.callback(process.kill)
        return process

    return start
