"""The data of the charts. tests/real/test_pages.py tests how a browser draws them."""

import random

import pytest

from loadgen.commands.hunt.charts import hunt_charts
from loadgen.commands.soak.view import SoakReport
from loadgen.model import events
from loadgen.model.endpoint import Calibration, Dialect
from loadgen.model.failure import Incident, IncidentFailure, IncidentRequest, WrongAnswer
from loadgen.report.charts.incident import compare_answers, incident_charts
from loadgen.report.charts.levels import level_charts
from loadgen.report.charts.timelines import is_flat, timeline_charts, trend
from loadgen.report.summary import summarize
from loadgen.verdict.ramp import by_level
from tests.journals import add_trial, new_state, record
from tests.synthetic_hunts import hunt_state

GIGABYTE = 2**30


def incident(*requests, **fields):
    requests = [IncidentRequest(body="", **request) for request in requests or [{"offset_s": 0}]]
    return Incident(
        failure=IncidentFailure(), dialect=Dialect(api="chat"), calibration=Calibration(), requests=requests, **fields
    )


def marked(spans):
    return "".join(f"[{span.text}]" if span.differs else span.text for span in spans)


def steady_load(seconds=60.0, memory=lambda t: GIGABYTE, ttft_ms=100.0, **settings):
    """Return a load of 40 equal requests a second."""
    state = new_state(**settings)
    ends = [step / 40 for step in range(1, round(seconds * 40))]
    scrapes = [events.Scrape(t=t, values={"memory_bytes": memory(t), "running": 4}) for t in range(int(seconds))]
    records = [record(start_s=max(0, t - 1), end_s=t, ttft_ms=ttft_ms) for t in ends]
    add_trial(state, records, more=scrapes, concurrency=4)
    return state


def charts_of(state):
    return {chart.id: chart for chart in timeline_charts({"": state}, summarize(state, SoakReport()))}


@pytest.mark.parametrize(
    ("wrong", "right", "expected"),
    [
        ("The sky is !!!!", "The sky is blue today.", ("The sky is [!!!!]", "The sky is [blue today.]")),
        ("a b c e f g", "a b c d e f g", ("a b c e f g", "a b c [d ]e f g")),
        ("Yes and the end", "No to the start", ("[Yes and the end]", "[No to the start]")),
        ("", "Hello", ("", "[Hello]")),
    ],
)
def test_the_words_that_differ_are_marked(wrong, right, expected):
    shown = compare_answers(incident(wrong_answer=WrongAnswer(prompt="p", answer=wrong, idle_answer=right)))
    assert (marked(shown.wrong), marked(shown.right)) == expected


def test_with_no_right_answer_nothing_is_marked():
    shown = compare_answers(incident(wrong_answer=WrongAnswer(prompt="p", answer="!!!")))
    assert (shown.prompt, marked(shown.wrong), shown.right) == ("p", "!!!", None)


def test_the_users_own_prompt_and_its_answers_stay_off_the_page():
    wrong = WrongAnswer(prompt="private", answer="!!!", idle_answer="private too")
    assert compare_answers(incident(wrong_answer=wrong, holds_user_prompts=True)) is None


def test_a_bar_of_the_waterfall_gives_its_length_and_not_its_end():
    late = {"offset_s": 5, "outcome": "ok", "ttft_ms": 120.456, "latency_ms": 1520.789}
    (waterfall, _), _ = incident_charts(incident({"offset_s": 0, "outcome": "timeout", "latency_ms": 9000}, late))
    assert waterfall.data[1]["hovertext"] == ["timeout after 9s", "ok after 1.52s<br>waiting 120ms, generating 1.4s"]


def test_an_outcome_is_drawn_as_its_share_of_all_requests():
    state = new_state("ramp")
    add_trial(state, [record() for _ in range(43)] + [record("timeout") for _ in range(7)], phase="ramp", concurrency=2)
    outcomes, *_ = level_charts({"": by_level(state)}, [], [], "concurrency")
    assert [(bars["name"], bars["y"], bars["hovertext"]) for bars in outcomes.data] == [
        ("ok", [86], ["43 of 50 (86%)"]),
        ("timeout", [14], ["7 of 50 (14%)"]),
    ]


@pytest.mark.parametrize("times", [(10, 20, 30, 30.01), (0.01, 10, 20, 30), (10, 10.01, 20, 30), (10, 20, 30, 30)])
def test_a_very_short_interval_of_a_hunt_makes_no_spike(times):
    lengths = [end - start for start, end in zip((0, *times), times, strict=False)]
    points = [
        events.Hunted(t=t, outcomes={"ok": 100 if length > 1 else 8}) for t, length in zip(times, lengths, strict=True)
    ]
    rates = next(chart for chart in hunt_charts(hunt_state(*points)) if chart.id == "hunt-requests").data[0]["y"]
    assert rates == pytest.approx([10] * 5, rel=0.1)


@pytest.mark.parametrize("seconds", [60.1, 60.3, 60.45])
def test_a_load_that_ends_early_in_its_last_interval_shows_no_dip(seconds):
    rates = charts_of(steady_load(seconds))["time-output_tokens_per_s"].data[0]["y"]
    assert rates[-1] == pytest.approx(400, rel=0.1)


def test_what_changed_comes_first_and_flat_charts_last():
    charts = list(charts_of(steady_load(memory=lambda t: GIGABYTE * (1 + t / 1000))).values())
    assert [chart.id for chart in charts if not chart.flat] == [charts[0].id] == ["time-memory_bytes"]


def test_one_chart_stays_open_when_all_are_flat():
    assert [chart.id for chart in charts_of(steady_load()).values() if not chart.flat] == ["time-ttft_ms"]


def test_a_small_leak_beside_large_weights_comes_first_and_is_not_drawn_from_zero():
    first, *_ = charts_of(steady_load(memory=lambda t: GIGABYTE * (80 + t / 600))).values()
    assert (first.id, first.layout["yaxis"]["rangemode"]) == ("time-memory_bytes", "normal")


def test_a_chart_with_an_slo_is_never_folded_away():
    assert not charts_of(steady_load(slo=["latency.p50<500ms"]))["time-latency_ms"].flat


def test_two_steady_runs_that_differ_are_not_flat():
    charts = timeline_charts({"a": steady_load(), "b": steady_load(memory=lambda t: 2 * GIGABYTE)}, None)
    assert [chart.id for chart in charts if not chart.flat] == ["time-memory_bytes"]


def test_small_noise_is_flat_and_one_spike_is_not():
    rng = random.Random(1)
    noise = [rng.gauss(100, 2) for _ in range(100)]
    spiked = [*noise[:50], 300, *noise[50:]]
    assert (is_flat(noise), is_flat(spiked), trend(spiked)) == (True, False, 0)
