"""A small sweep on llama.cpp, with a result that no busy machine can change, and the page of a sweep."""

import pytest

import loadgen
from tests.real.browser import drawn, open_page
from tests.real.conftest import tiny_command
from tests.support import TOGETHER, free_port


def test_slots_are_ranked_on_llamacpp():
    """Slots split the cache evenly, so eight have no room for the longer prompt. `-np none` does not start."""
    port = free_port()
    summary = loadgen.sweep(
        f"127.0.0.1:{port}",
        grid={"np": [1, 8, "none"], "input-tokens": [32, 600]},
        server_cmd=tiny_command(port, "-c", 1024, "-np", "{np}"),
        output_tokens=8,
        slo="ttft.p50<30s",
        max_concurrency=2,
    )
    assert [cell.status for cell in summary.cells] == [*["at_least"] * 3, "too_long", "not_started", "not_started"]
    assert [cell.rank for cell in summary.cells] == [1, 1, 1, None, None, None]
    assert summary.cells[1].capacity.input_tokens == pytest.approx(600, rel=0.05)
    assert "-np" in summary.cells[-1].error
    assert (summary.pick.settings, summary.exit_code) == ({"np": "1"}, 1)


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (390, "dark")])
def test_the_frontier_holds_the_cells_levels(sim, width, scheme):
    grid = {"input-tokens": [300, 100, 200], "param.user": ["<img src=x onerror=alert(1)>"]}
    summary = loadgen.sweep(sim("tokens=620:error", **TOGETHER).url, grid=grid, output_tokens=2)
    with open_page(summary.report, width, scheme=scheme) as (page, trouble):
        assert list(drawn(page, "frontier").values()) == [[6, 3, 2], [6, 3, 2]]  # the second is the law
        assert page.inner_text("h1") == summary.message
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.click("text=cell 2")
        assert "concurrency 7" in page.inner_text("h1")
        assert [each for each in trouble if not each.endswith("cells/002/report.html")] == []
