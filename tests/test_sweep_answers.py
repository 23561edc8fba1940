"""What a sweep concludes from its cells: ranks, the pick, laws, its verdict, and where the next cell starts."""

import csv
import io
from xml.etree import ElementTree

import pytest
from rich.console import Console

from loadgen.commands.sweep.cells import CellPosition, CellResult, likely_level
from loadgen.commands.sweep.view import cells_table, sweep_document
from loadgen.model.summary import Doubt
from loadgen.report.exports import as_csv, as_junit, as_markdown
from loadgen.report.html import as_html
from loadgen.report.terminal import console_for, print_document
from tests.synthetic_sweeps import ramp, swept

LENGTHS = "input-tokens=1000,2000,8000"
SERVER = {"server_cmd": "serve -np {np}"}


def rivals(ramps, **options):
    """`ramps`: for each value of np, its ramp at each length."""
    count = len(next(iter(ramps.values())))
    grid = [f"np={','.join(map(str, ramps))}", f"input-tokens={','.join(map(str, range(100, 100 + count)))}"]
    return swept(grid, lambda np, length: ramps[np][length - 100], **SERVER, **options)[1]


def ranks(summary):
    return [cell.rank for cell in summary.cells]


def test_configurations_are_ranked_at_each_workload():
    summary = rivals({1: [ramp(40), ramp(2)], 8: [ramp(64, None), ramp(5)]})
    assert ranks(summary) == [2, 2, 1, 1]
    assert summary.message == "Pick np=8: it has the highest capacity at every length."
    assert [row[:5] for row in cells_table(summary).rows[:2]] == [
        ["100", "8", "1", "at least 64", "-"],
        ["100", "1", "2", "40", "41"],
    ]
    assert (summary.verdict, summary.exit_code) == ("passed", 0)


def test_a_large_level_at_an_easy_workload_does_not_win_alone():
    summary = rivals({1: [ramp(200), ramp(2)], 8: [ramp(150), ramp(8)]})
    assert (summary.pick.settings, summary.pick.beaten_by) == ({"np": "8"}, [1])
    assert "beaten by np=1 at input-tokens=100" in summary.message


@pytest.mark.parametrize(
    "pair", [(ramp(9, tokens_per_s=9), ramp(8, band=(7, 10))), (ramp(20, 24, tokens_per_s=9), ramp(16, 32))]
)
def test_noise_and_coarse_brackets_share_a_rank(pair):
    summary = rivals({1: pair[:1], 8: pair[1:]})
    assert (ranks(summary), summary.pick.settings, summary.pick.tied) == ([1, 1], {"np": "8"}, [{"np": "1"}])


def test_the_top_of_the_range_decides_nothing():
    assert "a higher range may separate them" in rivals({1: [ramp(8, None)], 8: [ramp(8, None)]}).message


def test_a_server_that_fails_whatever_the_level_is_never_picked():
    summary = rivals({1: [ramp(3)], 8: [ramp(90, depends_on="history")]})
    assert (ranks(summary), summary.pick.settings, summary.cells[1].status) == ([1, None], {"np": "1"}, "erratic")
    assert "a reason other than the level" in summary.message


def test_a_rival_that_was_cut_short_is_named():
    summary = rivals({1: [ramp(9)], 8: [ramp(4, None, verdict="inconclusive", doubt=Doubt("Busy.", "Wait."))]})
    assert "may be better: np=8" in summary.message


def test_rivals_that_were_sent_other_lengths_are_noted():
    [note] = rivals({1: [ramp(9, answer=500)], 8: [ramp(20, answer=24)]}).warnings
    assert "not sent the same" in note


@pytest.mark.parametrize(
    ("other", "end", "code"),
    [
        (ramp(None), "completed", 1),
        (ramp(None, None, verdict="inconclusive", stop_reason="client_saturated"), "completed", 3),
        (ramp(None, None, verdict="inconclusive", stop_reason="never_ready", trials=[]), "completed", 3),
        (ramp(None, 30, stop_reason="max_duration"), "max_duration", 3),  # it began high, and had yet to come down
        (ramp(None, 30, stop_reason="interrupted"), "interrupted", 130),
        (None, "killed", 130),
    ],
)
def test_only_a_server_that_failed_is_blamed(other, end, code):
    summary = rivals({1: [ramp(4)], 8: [other]}, end=end)
    assert summary.exit_code == code
    assert bool(summary.pick) == (end == "completed") == (not summary.next_command)


def law_of(limit, grid=LENGTHS, **options):
    return [law.message for law in swept([grid], limit, **options)[1].laws]


def test_a_budget_of_prompt_tokens():
    said = law_of(lambda length: ramp(56_100 // length, prompt=length))
    assert said == ["The server fails above about 56,000 prompt tokens in flight, at any length."]


def test_a_budget_that_counts_answers_too():
    [said] = law_of(lambda length: ramp(90_000 // (length + 2000), prompt=length, answer=2000))
    assert "90,000 prompt and answer tokens" in said


def test_a_limit_on_requests():
    [said] = law_of(lambda length: ramp(22, prompt=length))
    assert said.endswith("concurrency 22: the same number of requests at any length.")


def test_a_budget_on_a_length_axis():
    [said] = law_of(lambda users: ramp(8000 // users, prompt=8000 // users), "concurrency=1,4,16", axis="input-tokens")
    assert "8,000 prompt tokens in flight" in said


@pytest.mark.parametrize(
    ("grid", "limit"),
    [
        ("input-tokens=1000,8000", lambda length: ramp(56_000 // length, prompt=length)),
        ("input-tokens=1000,1010,1020", lambda length: ramp(5, prompt=length)),
        (LENGTHS, lambda length: ramp(min(40, 56_000 // length), prompt=length)),
        (LENGTHS, lambda length: ramp(int(1000 / length**0.5), prompt=length)),
        (LENGTHS, lambda length: ramp(32_000 // length, 64_000 // length, prompt=length)),
        (LENGTHS, lambda length: ramp(256, None, prompt=length)),
        (LENGTHS, lambda length: ramp(22, prompt=length, depends_on="history")),
        (LENGTHS, lambda length: ramp(22, prompt=900)),  # all were clipped to one length
        (f"{LENGTHS},9000", lambda length: ramp(56_000 // length if length < 9000 else None, prompt=length)),
        (f"{LENGTHS},500", lambda length: ramp(22, prompt=length) if length > 500 else ramp(64, None, prompt=500)),
    ],
)
def test_no_law_unless_the_brackets_really_agree(grid, limit):
    assert law_of(limit, grid) == []


def test_a_cell_starts_from_its_neighbours():
    def at(line, size):
        return CellPosition((line,), (str(size),), size)

    first = [CellResult(at("a", 1000), 40), CellResult(at("a", 2000), 40)]
    assert likely_level(at("a", 1000), []) is None
    assert likely_level(at("a", 2000), first[:1]) == pytest.approx(20)
    assert likely_level(at("a", 4000), first) == 40
    assert likely_level(at("b", 1000), first) == 40
    assert likely_level(at("b", 2000), [*first, CellResult(at("b", 1000), 9)]) == 9
    assert likely_level(at("a", 250), [first[0], CellResult(at("a", 2000), 20)]) == pytest.approx(160)


def test_a_narrow_terminal_loses_figures_and_breaks_no_word():
    screen = io.StringIO()
    print_document(Console(file=screen, width=60), sweep_document(rivals({1: [ramp(40)], 8: [ramp(64, None)]})))
    header, row = screen.getvalue().splitlines()[2:4]
    assert header.split() == ["input-tokens", "np", "rank", "passes", "at", "fails", "at", "limited", "by"]
    assert row.split() == ["100", "8", "1", "at", "least", "64", "-", "end", "of", "range"]


def test_foreign_text_stays_text():
    text = "=1</script><img src=x>[red]\x1b[2J\x00"
    grid = [f"np={text[:-1]},2", LENGTHS]
    stored, summary = swept(grid, lambda np, _: ramp(3 if np == 2 else None, message=text), **SERVER)
    screen = io.StringIO()
    document = sweep_document(summary, stored)
    print_document(console_for(screen), document)
    assert "[red]\\x1b[2J" in screen.getvalue()
    assert "\x1b" not in screen.getvalue()
    assert "<img src=x" not in as_html(document) + as_markdown(document)
    suite = ElementTree.fromstring(as_junit(document))[0]
    assert (suite.get("tests"), suite.get("failures")) == ("7", "4")
    row = list(csv.DictReader(io.StringIO(as_csv(document))))[1]
    assert row["grid.np"][:2] == row["message"][:2] == "'="
