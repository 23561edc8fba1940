"""The pages, as a reader meets them in Chromium. One browser serves all the tests, and each page is built once."""

import json
from contextlib import ExitStack
from functools import cache

import pytest
from pytest import approx

from loadgen.units import show_duration
from tests.real import sample_pages as samples
from tests.real.browser import chromium, drawn, page_in, wait_until_drawn

PHONE = {"width": 390, "scheme": "dark", "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def build(sample):
        folder = tmp_path_factory.mktemp(sample.__name__) / "run"
        sample(folder)
        return folder

    return build


@pytest.fixture
def show(browser, folder_of):
    """Open a sample's page. The test fails if the page logs an error, opens a dialog or loads anything."""
    troubles = []
    with ExitStack() as stack:

        def open_sample(sample, **options):
            page, trouble = stack.enter_context(page_in(browser, folder_of(sample) / "report.html", **options))
            troubles.append(trouble)
            return page

        yield open_sample
    assert not any(troubles)


def read_json(path):
    return json.loads(path.read_text())


def texts(page, selector):
    return page.locator(selector).all_inner_texts()


def fact(page, label):
    return page.inner_text(f"dt:text-is('{label}') + dd")


def tiles(page):
    return {label: value for value, label in (text.split("\n") for text in texts(page, ".tiles li"))}


def table(page, title):
    """Return its rows, each with its cells by the name of their column."""
    section = page.locator("section", has=page.locator(f"h2:text-is('{title}')"))
    header = section.locator("th").all_inner_texts()
    return [dict(zip(header, row.split("\t"), strict=True)) for row in section.locator("tbody tr").all_inner_texts()]


def visible_charts(page):
    return page.eval_on_selector_all(".chart", "all => all.filter(e => e.checkVisibility()).map(e => e.id)")


def x_range(page, chart):
    return page.eval_on_selector(f"#{chart}", "e => e.layout.xaxis.range")


def box_of(page, selector):
    element = page.locator(selector).first
    element.scroll_into_view_if_needed()
    return element.bounding_box()


def hover_text(page, selector):
    box = box_of(page, selector)
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_selector(".hoverlayer text")
    return " ".join(page.locator(".hoverlayer text").all_text_contents())


def drag_across_middle(page, chart):
    box = box_of(page, f"#{chart} .nsewdrag")
    y = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + box["width"] / 4, y)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 3 / 4, y, steps=4)
    page.mouse.up()


def swipe_up(page, chart):
    """Return where the page was scrolled to when the finger touched it."""
    box = box_of(page, f"#{chart} .nsewdrag")
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    before = page.evaluate("scrollY")
    devtools = page.context.new_cdp_session(page)
    for step in range(6):
        touch = {"type": "touchMove" if step else "touchStart", "touchPoints": [{"x": x, "y": y - 15 * step}]}
        devtools.send("Input.dispatchTouchEvent", touch)
    devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    return before


def follow(page, link):
    with page.expect_navigation():
        page.click(link)
    wait_until_drawn(page)


@pytest.mark.parametrize("sample", samples.ALL, ids=lambda sample: sample.__name__)
def test_on_a_phone_a_swipe_over_a_chart_scrolls_and_nothing_is_too_wide(show, sample):
    page = show(sample, **PHONE)
    page.eval_on_selector_all("details", "all => all.forEach(e => e.open = true)")
    page.wait_for_function("() => [...document.querySelectorAll('.chart')].every(e => e.querySelector('.nsewdrag'))")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    before = swipe_up(page, visible_charts(page)[0])
    page.wait_for_function("before => scrollY > before", arg=before)


def test_on_a_phone_a_tap_shows_the_values(show):
    page = show(samples.ramp_with_errors, **PHONE)
    box = box_of(page, "#outcomes .point path")
    page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_selector(".hoverlayer text:has-text('(100%)')")


def test_every_wrong_answer_is_shown_as_wrong_with_the_right_one_beside_it(show, folder_of):
    page = show(samples.ramp_with_wrong_answers)
    incident = folder_of(samples.ramp_with_wrong_answers) / "incidents/001"
    requests = read_json(incident / "incident.json")["requests"]
    assert [request["outcome"] for request in requests] == ["corrupted"] * 4
    assert [label[-1] for label in page.locator("#waterfall .ytick").all_text_contents()] == ["✗"] * 4
    body = next(read_json(incident / request["body"]) for request in requests if request["role"] == "failed")
    assert body["messages"][-1]["content"] in page.inner_text(".answers .prompt pre")
    assert page.inner_text(".answers .wrong pre").split() == ["w0", "w1", "w2", *["la"] * 13]
    assert page.inner_text(".answers .wrong mark").split() == ["la"] * 13
    assert page.inner_text(".answers .right mark").split() == [f"w{place}" for place in range(3, 16)]
    wrong, right = (box_of(page, f".answers .{side}") for side in ("wrong", "right"))
    assert (wrong["y"], wrong["x"] < right["x"]) == (right["y"], True)


def test_a_bar_of_the_waterfall_gives_its_own_length(show, folder_of):
    page = show(samples.ramp_with_wrong_answers)
    requests = read_json(folder_of(samples.ramp_with_wrong_answers) / "incidents/001/incident.json")["requests"]
    last_s = max(request["offset_s"] for request in requests)
    lengths = [show_duration(request["latency_ms"] / 1000) for request in requests if request["offset_s"] == last_s]
    shown = hover_text(page, "#waterfall .point:last-child path")
    assert any(shown.startswith(f"corrupted after {length}") for length in lengths)


def test_hiding_ok_leaves_the_share_of_errors_as_it_is(show):
    page = show(samples.ramp_with_errors)
    assert drawn(page, "outcomes") == {"ok": [100, 100, 100, 86], "server_error": [0, 0, 0, 14]}
    page.locator("#outcomes .legendtoggle").first.click()
    page.wait_for_function("() => document.getElementById('outcomes').data[0].visible === 'legendonly'")
    assert drawn(page, "outcomes")["server_error"] == [0, 0, 0, 14]
    assert "28 of 200 (14%)" in hover_text(page, "#outcomes .point:last-child path")


def test_a_drag_zooms_every_level_chart_and_a_double_click_undoes_it(show):
    page = show(samples.ramp_with_errors)
    drag_across_middle(page, "ttft_ms")
    page.wait_for_function("() => document.getElementById('latency_ms').layout.xaxis.range[0] > 0")
    assert x_range(page, "ttft_ms") == x_range(page, "latency_ms") == approx([0.5, 2.5], abs=0.05)
    page.dblclick("#latency_ms .nsewdrag", force=True)
    page.wait_for_function("() => document.getElementById('ttft_ms').layout.xaxis.range[0] === -0.5")


def test_a_ramp_gives_one_figure_for_its_capacity_and_leaves_canaries_out(show):
    page = show(samples.ramp_with_errors)
    assert (tiles(page)["tokens/s at 4"], tiles(page)["median latency at 4"]) == ("100", "440ms")
    assert "100 tokens/s" in fact(page, "Capacity")
    assert "100 prompt tokens and 11 output tokens" in fact(page, "Capacity")
    level = table(page, "Levels")[2]
    assert (level["concurrency"], level["tokens/s"], level["latency p50"]) == ("4", "100", "440ms")
    assert drawn(page, "output_tokens_per_s")["tokens/s"][2] == approx(100)
    assert drawn(page, "latency_ms")["p50"] == [100, 200, 440, 800]


def test_an_slo_is_drawn_on_its_chart_with_the_level_that_misses_it(show):
    page = show(samples.ramp_with_slo)
    assert page.locator("#latency_ms .shape-label-text").all_text_contents() == ["fails", f"SLO {samples.SLO}"]
    assert fact(page, "Limited by") == f"{samples.SLO}, which is missed at concurrency 8"
    assert "340ms" in fact(page, "SLOs")
    assert "outcomes" not in visible_charts(page)  # every request was ok


def test_what_changed_comes_first_and_flat_charts_are_folded(show):
    page = show(samples.load_with_growing_memory)
    assert visible_charts(page) == ["time-memory_bytes"]
    assert hover_text(page, "#time-memory_bytes .nsewdrag").endswith(" MB")
    drag_across_middle(page, "time-memory_bytes")
    page.click("details.flat > summary")
    page.wait_for_function("() => document.getElementById('time-running').layout?.xaxis.range[0] > 0")
    assert x_range(page, "time-running") == x_range(page, "time-memory_bytes")
    assert box_of(page, "#time-running .nsewdrag")["width"] == box_of(page, "#time-memory_bytes .nsewdrag")["width"]


def test_outages_are_shaded_and_listed(show):
    page = show(samples.soak_with_outages)
    shapes = page.eval_on_selector("#time-output_tokens_per_s", "e => e.layout.shapes")
    minutes = [shape[end] for shape in shapes if shape["type"] == "rect" for end in ("x0", "x1")]
    assert minutes == approx([300 / 60, 360 / 60, 800 / 60, 860 / 60])
    assert page.locator("#time-errors .shape-label-text").all_text_contents() == ["restart", "restart"]
    assert [(row["start"], row["length"]) for row in table(page, "Outages")] == [("5m", "1m"), ("13m20s", "1m")]
    assert tiles(page)["available"] == "90.0%"


def test_thinning_a_long_soak_hides_neither_a_failure_nor_a_spike(show, folder_of):
    page = show(samples.long_soak)
    slowest = read_json(folder_of(samples.long_soak) / "summary.json")["totals"]["tpot_ms"]["max"]
    assert sum(drawn(page, "time-errors")["server_error"]) == 1
    assert max(filter(None, drawn(page, "time-tpot_ms")["max"])) == approx(slowest)
    assert slowest > 1000


def test_a_hunt_tells_new_unconfirmed_and_known_findings_apart(show):
    page = show(samples.hunt)
    colours = page.eval_on_selector_all("article", "all => all.map(e => [e.id, getComputedStyle(e).borderLeftColor])")
    first, second, unconfirmed = dict(colours).values()
    assert list(dict(colours)) == ["finding-1", "finding-2", "unconfirmed-1"]
    assert first == second != unconfirmed
    assert "First seen 21s" in page.inner_text("#finding-2")
    assert "does not fail the hunt" in page.inner_text("#unconfirmed-1")
    known = [fact(page, f"Known {number}").partition(":")[0] for number in (1, 2, 3)]
    assert known == ["still reproduces", "fixed", "not tested"]
    page.click(".matrix a:text-is('2')")
    assert page.get_attribute("article:target", "id") == "finding-2"


def test_a_hunts_last_point_is_no_spike(show):
    (rates,) = drawn(show(samples.hunt), "hunt-requests").values()
    assert rates == approx([100 / 30, 100 / 30, 108 / 30, 108 / 30], abs=0.001)


def test_a_cell_that_found_its_limit_has_the_sweeps_colour_and_links_back(show):
    page = show(samples.sweep_over_configurations)
    assert drawn(page, "frontier") == {"api=chat": [6, 2], "api=completions": [6, 2]}
    headline = page.inner_text("h1")
    assert page.get_attribute("header", "class") == "passed"
    follow(page, "a:text-is('cell 1')")
    assert "concurrency 7" in page.inner_text("h1")
    assert (page.get_attribute("header", "class"), page.text_content(".badge")) == ("passed", "✓ limit found")
    follow(page, "header dt a")
    assert page.inner_text("h1") == headline


def test_compared_runs_have_one_name_each_and_a_link(show):
    page = show(samples.three_compared_runs)
    names = ["baseline", "larger", "smaller"]
    ranking = table(page, "Capacity within the SLOs")
    assert [(row["rank"], row["run"]) for row in ranking] == [("1", "larger"), ("2", "baseline"), ("3", "smaller")]
    assert texts(page, "header dt a") == list(drawn(page, "output_tokens_per_s")) == names
    lines = drawn(page, "latency_ms")
    assert [lines[f"{name} p50"][2] for name in names] == [340, 340, 5000]
    follow(page, "header dt a:text-is('smaller')")
    assert "fails at concurrency 4" in page.inner_text("h1")


def test_hostile_text_runs_nothing_in_a_run_with_no_ok_request(show):
    page = show(samples.run_with_hostile_text)
    assert "<img src=x onerror=alert(1)>" in page.inner_text("header")
    assert page.query_selector("main img") is None
