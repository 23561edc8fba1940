"""The files that are derived from a run. Failing to draw one never changes the verdict."""

from pathlib import Path

from loadgen.model.comparison import Comparison
from loadgen.model.summary import Summary
from loadgen.report.comparison import Contender
from loadgen.report.exports.junit import as_junit
from loadgen.report.stories.story import Story
from loadgen.report.summary import summarize
from loadgen.report.words import notices
from loadgen.store.files import write_atomically, write_json
from loadgen.store.fold import Fold
from loadgen.store.folder import REPORT, SUMMARY


def write_reports(fold: Fold, story: Story, running: bool = False, junit: str | None = None) -> Summary:
    summary = summarize(fold, story, running)
    # The summary goes first: it is small, and a disk that is nearly full may hold nothing more.
    _write_summary(fold, summary)
    try:
        from loadgen.report.html import run_page

        write_atomically(fold.folder / REPORT, run_page(fold, summary, story))
        summary.report = str(fold.folder / REPORT)
    except Exception as error:
        summary.warnings.append(notices.not_drawn(REPORT, error))
    if junit:
        _write_junit(Path(junit).expanduser(), summary, story)
    _write_summary(fold, summary)
    return summary


def write_comparison(folder: Path, contenders: list[Contender], comparison: Comparison) -> None:
    try:
        from loadgen.report.compared.page import comparison_page

        write_atomically(folder / REPORT, comparison_page(contenders, comparison))
        comparison.report = str(folder / REPORT)
        write_json(folder / "comparison.json", comparison)
    except Exception as error:
        comparison.warnings.append(notices.not_drawn(REPORT, error))


def _write_junit(path: Path, summary: Summary, story: Story) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_junit(summary, story))
    except OSError as error:
        summary.warnings.append(notices.not_written(f"--junit {path}", error))


def _write_summary(fold: Fold, summary: Summary) -> None:
    try:
        write_json(fold.folder / SUMMARY, summary)
    except OSError as error:
        text = notices.not_written(SUMMARY, error)
        if text not in summary.warnings:
            summary.warnings.append(text)
