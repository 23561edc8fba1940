"""The files that are derived from a sweep. Failing to write one never changes the verdict."""

from pathlib import Path

from loadgen.model.sweep import StoredSweep, SweepSummary
from loadgen.report.sweep.exports import as_junit
from loadgen.report.words import notices
from loadgen.store.files import write_atomically, write_json
from loadgen.store.folder import REPORT, SUMMARY


def write_sweep_reports(
    folder: Path, stored: StoredSweep, summary: SweepSummary, junit: str | None = None
) -> SweepSummary:
    write_summary(folder, summary)  # first, since a disk that is nearly full may hold nothing more
    try:
        from loadgen.report.sweep.page import sweep_page

        write_atomically(folder / REPORT, sweep_page(folder, stored, summary))
        summary.report = str(folder / REPORT)
    except Exception as error:
        summary.warnings.append(notices.not_drawn(REPORT, error))
    if junit:
        _write_junit(Path(junit).expanduser(), summary)
    write_summary(folder, summary)
    return summary


def write_summary(folder: Path, summary: SweepSummary) -> None:
    try:
        write_json(folder / SUMMARY, summary)
    except OSError as error:
        text = notices.not_written(SUMMARY, error)
        if text not in summary.warnings:
            summary.warnings.append(text)


def _write_junit(path: Path, summary: SweepSummary) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_junit(summary))
    except OSError as error:
        summary.warnings.append(notices.not_written(f"--junit {path}", error))
