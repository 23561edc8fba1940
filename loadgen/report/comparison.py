"""comparison.json: runs side by side, ranked, and whether a later one is worse than the first."""

from collections.abc import Sequence
from typing import NamedTuple

from fastdigest import TDigest

from loadgen.errors import Exit
from loadgen.model.comparison import ComparedLevel, ComparedRun, Comparison, Side, Slower
from loadgen.model.summary import Verdict
from loadgen.report.compared import differences, words
from loadgen.report.compared.headline import headline
from loadgen.report.compared.names import names_of
from loadgen.report.stories.story import VERDICT_EXITS, Story
from loadgen.report.summary import summarize
from loadgen.store.fold import Fold
from loadgen.verdict.breaking import new_errors
from loadgen.verdict.comparison import Weighed, weigh
from loadgen.verdict.entrant import Entrant, Shared, entrant_of
from loadgen.verdict.ranking import ranks_of

_WORST_FIRST: tuple[Verdict, ...] = ("failed", "inconclusive", "passed")


class Contender(NamedTuple):
    fold: Fold
    story: Story


class _Later(NamedTuple):
    """A run that was held against the baseline."""

    run: Entrant
    pair: words.Pair
    weighed: Weighed


def compare_runs(contenders: Sequence[Contender], tolerance: float, command: str) -> Comparison:
    """The first is the baseline."""
    runs = [entrant_of(fold, summarize(fold, story), story.by_level) for fold, story in contenders]
    names = names_of([fold.folder for fold, _ in contenders])
    differences.check_axes(names, runs)
    baseline = runs[0]
    later = [
        _Later(run, words.pair_of(names, place), weigh(baseline, run, tolerance, len(runs) - 1))
        for place, run in enumerate(runs[1:], 1)
    ]
    rows = [_row(names[0], baseline)]
    rows += [_later_row(name, baseline, each) for name, each in zip(names[1:], later, strict=True)]
    ranks = ranks_of(runs, tolerance)
    for place, rank in ranks.items():
        rows[place].rank = rank
    # The keys for two runs describe the one that decides.
    decider = min(range(len(later)), key=lambda place: _WORST_FIRST.index(later[place].weighed.verdict))
    worst = later[decider]
    verdict = worst.weighed.verdict
    comparison = Comparison(
        command=command,
        verdict=verdict,
        message="",
        tolerance=tolerance,
        before=_side(baseline),
        after=_side(worst.run),
        regressions=[
            each.pair.about(text) for each, row in zip(later, rows[1:], strict=True) for text in row.regressions
        ],
        new_errors=rows[decider + 1].new_errors,
        levels=rows[decider + 1].levels,
        axis=baseline.axis.name if all(run.is_ramp for run in runs) else None,
        ranking=[names[place] for place in ranks],
        runs=rows,
        warnings=_warnings(contenders, baseline, later),
        exit_code=int(VERDICT_EXITS.get(verdict, Exit.INCONCLUSIVE)),
    )
    ruling = words.ruling(worst.pair, baseline, worst.run, worst.weighed, tolerance)
    comparison.message = headline(comparison, ruling)
    return comparison


def _side(run: Entrant) -> Side:
    return Side(**{name: getattr(run.summary, name) for name in Side.__struct_fields__})


def _row(name: str, run: Entrant) -> ComparedRun:
    summary = run.summary
    return ComparedRun(
        name=name,
        run_dir=summary.run_dir,
        command=summary.command,
        verdict=summary.verdict,
        message=summary.message,
        slos=run.slos,
        highest_passing_level=run.passing,
        first_failing_level=run.failing,
        capacity=run.capacity,
        totals=summary.totals,
    )


def _later_row(name: str, baseline: Entrant, later: _Later) -> ComparedRun:
    run, _, weighed = later
    row = _row(name, run)
    row.against_baseline = weighed.verdict
    row.regressions = [words.worse(regression, run) for regression in weighed.regressions]
    row.gain = weighed.gain
    row.trade_offs = [words.slower(slowdown, run) for slowdown in weighed.trade_offs]
    row.new_errors = new_errors(baseline.summary, run.summary)
    row.levels = [_level(shared, later) for shared in weighed.levels]
    return row


def _level(shared: Shared, later: _Later) -> ComparedLevel:
    level, old, new = shared
    found = [each for each in later.weighed.regressions if isinstance(each, Slower) and each.load == level]
    return ComparedLevel(
        load=level or None,
        verdicts=[old.merged.verdict, new.merged.verdict],
        regressions=[words.slower(slower, later.run) for slower in found],
        ttft_ms=[_median(old.stats.ttft), _median(new.stats.ttft)],
        tpot_ms=[_median(old.stats.tpot), _median(new.stats.tpot)],
        latency_ms=[_median(old.stats.latency), _median(new.stats.latency)],
        output_tokens_per_s=[old.merged.output_tokens_per_s, new.merged.output_tokens_per_s],
    )


def _median(digest: TDigest) -> float | None:
    return None if digest.is_empty() else round(digest.median(), 3)


def _warnings(contenders: Sequence[Contender], baseline: Entrant, later: list[_Later]) -> list[str]:
    found: list[str] = []
    for contender, (run, pair, weighed) in zip(contenders[1:], later, strict=True):
        found += map(pair.about, differences.notices(contenders[0].fold, contender.fold))
        found += words.gaps(pair, baseline, run, weighed)
    return list(dict.fromkeys(found))
