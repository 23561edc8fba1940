"""Long runs, long prompts and long files."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import loadgen, pacer, table

_TRACE_ROWS = 20_000_000


def million() -> None:
    def rows() -> Iterator[list[str]]:
        for requests in (100_000, 1_000_000):
            folder = Path(f"soak-{requests}")
            with pacer(0, 0, fail_every=10) as server:
                load = "-c", 64, "-n", requests, "--input-tokens", 128, "--output-tokens", 4
                run = loadgen("soak", server.url, *load, "--out", folder)
            report = loadgen("report", folder)
            summary, page = report.json(), (folder / "report.html").stat().st_size
            disk = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            counts = summary["totals"]["requests"], summary["totals"]["failures"], len(summary["errors"])
            yield [
                *(f"{value:,.0f}" for value in (*counts, run.memory_mb, disk / 1e6)),
                f"{report.seconds:.1f}",
                f"{report.memory_mb:.0f}",
                f"{page / 1e6:.1f}",
            ]

    header = ["Requests", "Errors", "Signatures", "Memory, MB", "Disk, MB", "`report`, s", "Its memory, MB", "Page, MB"]
    table("A soak in which every tenth request fails with a new id", header, rows())


def trace() -> None:
    with Path("trace.csv").open("w") as file:
        file.write("Timestamp,Request tokens,Response tokens\n")
        file.writelines(f"{n / 1000},{40 + n % 400},{2 + n % 3}\n" for n in range(_TRACE_ROWS))

    def rows() -> Iterator[list[str]]:
        for requests in (20_000, 200_000):
            with pacer(0, 0) as server:
                cost = loadgen("run", server.url, "--data", "trace.csv", "-c", 64, "-n", requests)
            summary = cost.json()
            start = server.truth["first_request"] - cost.started + summary["trials"][0]["start_s"]
            yield [f"{summary['totals']['requests']:,}", f"{start:.2f}", f"{cost.memory_mb:.0f}"]

    table(f"A trace of {_TRACE_ROWS:,} rows", ["Rows sent", "Load starts after, s", "Memory, MB"], rows())


def long_prompts() -> None:
    with pacer() as server:
        cost = loadgen("run", server.url, "-c", 256, "-n", 1024, "--input-tokens", "128k", "--output-tokens", 100)
    summary = cost.json()
    errors = [f"{summary['totals']['ttft_ms'][p] - server.truth[f'ttft_{p}']:+.1f}" for p in ("p50", "p99")]
    table(
        "256 streams with prompts of 128k tokens",
        ["Longest event-loop lag, ms", "TTFT error p50, ms", "p99", "Memory, MB", "Verdict"],
        [[summary["client"]["max_loop_lag_ms"], *errors, f"{cost.memory_mb:.0f}", summary["verdict"]]],
    )
