import json

import pytest

import loadgen
from tests.real.browser import open_page
from tests.support import TINY, TOGETHER, cli
from tests.synthetic_runs import soak_state, write_reports
from tests.test_reports import HOSTILE


def drawn(page, chart):
    """What Plotly really plotted: each trace's name and its y values."""
    script = "e => e.calcdata.map(points => [points[0].trace.name, points.map(p => p.s ?? p.y)])"
    return dict(page.eval_on_selector(f"#{chart}", script))


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (390, "dark")])
def test_a_ramps_charts_hold_its_numbers(sim, width, scheme):
    summary = loadgen.ramp(sim("in-flight=4:error", **TOGETHER).url, levels="1,2,4,5", **TINY)
    with open_page(summary.report, width, scheme=scheme) as (page, trouble):
        first, second = summary.trials[:2]
        assert drawn(page, "ttft_ms")["p50"][:2] == [first["ttft_ms"]["p50"], second["ttft_ms"]["p50"]]
        assert drawn(page, "output_tokens_per_s")["tokens/s"][0] == pytest.approx(first["output_tokens_per_s"], 0.01)
        assert [share > 0 for share in drawn(page, "outcomes")["server_error"]] == [False, False, False, True]
        assert page.inner_text("h1") == summary.message
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert trouble == []


def test_thinning_a_long_soak_hides_neither_a_failure_nor_a_spike():
    errors = iter(["once"])
    state = soak_state(
        requests=50_000,
        slowdown=lambda t: 100 if 9000 < t < 9001 else 1,
        error=lambda t, _: next(errors, None) if t > 20_000 else None,
        folder="soak",
    )
    summary = write_reports(state)
    with open_page(summary["report"]) as (page, trouble):
        assert sum(drawn(page, "time-errors")["server_error"]) == 1
        assert max(filter(None, drawn(page, "time-tpot_ms")["max"])) == pytest.approx(
            summary["totals"]["tpot_ms"]["max"]
        )
        assert (summary["totals"]["tpot_ms"]["max"] > 1000, trouble) == (True, [])


def test_a_comparison_draws_both_runs(sim):
    runs = [loadgen.ramp(sim(ttft_ms=ms).url, levels="1,2", **TINY) for ms in (20, 200)]
    report = json.loads(cli("compare", *(run.run_dir for run in runs), "--json").stdout)["report"]
    with open_page(report) as (page, trouble):
        lines = drawn(page, "ttft_ms")
        assert [lines["before p50"], lines["after p50"]] == [[t["ttft_ms"]["p50"] for t in run.trials] for run in runs]
        assert trouble == []


def test_hostile_text_runs_nothing_in_a_run_with_no_ok_request(mock):
    server = mock(lambda call: call.reply(500, {"error": HOSTILE}))
    server.pages["/v1/models"] = {"data": [{"id": HOSTILE}]}
    with open_page(loadgen.run(server.url, concurrency=2, requests=6, **TINY).report) as (page, trouble):
        assert "<img src=x onerror=alert(1)>" in page.inner_text("header")
        assert (page.query_selector("main img"), trouble) == (None, [])
