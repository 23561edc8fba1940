"""Long runs, long prompts and long files."""

from pathlib import Path

from benchmarks.harness import loadgen, pacer, table, ttft_of

_TRACE_ROWS = 20_000_000


def million() -> None:
    header = ["Requests", "Errors", "Signatures", "Memory, MB", "Disk, MB", "`report`, s", "Its memory, MB", "Page, MB"]
    table("A soak in which every tenth request fails with a new id", header, map(_soak_row, (100_000, 1_000_000)))


def _soak_row(requests: int) -> list[str]:
    folder = Path(f"soak-{requests}")
    load = ["-c", 64, "-n", requests, "--input-tokens", 128, "--output-tokens", 4]
    with pacer(ttft_ms=0, gap_ms=0, fail_every=10) as server:
        run = loadgen("soak", server.url, *load, "--out", folder)
    report = loadgen("report", folder)
    summary = report.json()
    page_bytes = (folder / "report.html").stat().st_size
    disk_bytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return [
        f"{summary['totals']['requests']:,}",
        f"{summary['totals']['failures']:,}",
        f"{len(summary['errors']):,}",
        f"{run.memory_mb:,.0f}",
        f"{disk_bytes / 1e6:,.0f}",
        f"{report.seconds:.1f}",
        f"{report.memory_mb:.0f}",
        f"{page_bytes / 1e6:.1f}",
    ]


def trace() -> None:
    with Path("trace.csv").open("w") as file:
        file.write("Timestamp,Request tokens,Response tokens\n")
        file.writelines(f"{n / 1000},{40 + n % 400},{2 + n % 3}\n" for n in range(_TRACE_ROWS))
    header = ["Rows sent", "Load starts after, s", "Memory, MB"]
    table(f"A trace of {_TRACE_ROWS:,} rows", header, map(_trace_row, (20_000, 200_000)))


def _trace_row(requests: int) -> list[str]:
    with pacer(ttft_ms=0, gap_ms=0) as server:
        cost = loadgen("run", server.url, "--data", "trace.csv", "-c", 64, "-n", requests)
    summary = cost.json()
    start_s = server.first_request - cost.started + summary["trials"][0]["start_s"]
    return [f"{summary['totals']['requests']:,}", f"{start_s:.2f}", f"{cost.memory_mb:.0f}"]


def long_prompts() -> None:
    with pacer() as server:
        cost = loadgen("run", server.url, "-c", 256, "-n", 1024, "--input-tokens", "128k", "--output-tokens", 100)
    summary = cost.json()
    error = server.error_of(ttft_of(summary))
    header = ["Longest event-loop lag, ms", "TTFT error p50, ms", "p99", "Memory, MB", "Verdict"]
    row = [
        summary["client"]["max_loop_lag_ms"],
        f"{error.p50:+.1f}",
        f"{error.p99:+.1f}",
        f"{cost.memory_mb:.0f}",
        summary["verdict"],
    ]
    table("256 streams with prompts of 128k tokens", header, [row])
