"""Run every case with every seed, and count the verdicts that were wrong."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import checkout
from benchmarks.harness import table
from benchmarks.verdicts import simulated
from benchmarks.verdicts.case import Case, Grade, Real, Verdict, grade
from benchmarks.verdicts.running import run_case

SEEDS = range(1, 5)  # over 300 runs on the simulator
JOBS = 3  # a run spends about a third of its time waiting
_REAL_SEEDS = 3  # a real run takes ten times as long
_COUNTED = {
    "Misses": Grade.MISS,
    "False alarms": Grade.FALSE_ALARM,
    "Inconclusive": Grade.INCONCLUSIVE,
    "Misnamed": Grade.MISNAMED,
}


class Run(NamedTuple):
    case: Case
    seed: int
    given: Verdict
    folder: Path
    seconds: float

    @property
    def grade(self) -> Grade:
        return grade(self.case.truth, self.given)


def cases_named(parts: Sequence[str]) -> list[Case]:
    """Those whose name holds any of `parts`, or all of them."""
    cases = simulated.CASES
    if os.environ.get("LOADGEN_REAL"):
        from benchmarks.verdicts import real

        os.environ["LOADGEN_REAL"] = str(Path(os.environ["LOADGEN_REAL"]).expanduser().resolve())
        cases = cases + real.CASES
    return [case for case in cases if not parts or any(part in case.name for part in parts)]


def verdicts(cases: Sequence[Case] = simulated.CASES, seeds: Sequence[int] = SEEDS, jobs: int = JOBS) -> None:
    os.environ.update(checkout.variables(checkout.ROOT))  # for the process that the others are forked from
    folder = checkout.ROOT / "runs" / time.strftime("verdicts-%Y%m%d-%H%M%S")
    started = time.monotonic()
    runs: list[Run] = []

    def rows() -> Iterator[list[object]]:
        for of_case in _run_all(cases, seeds, jobs, folder):
            runs.extend(of_case)
            case = of_case[0].case
            yield [case.name, case.command, case.truth, *_counts(of_case)]
        yield ["Total", "", "", *_counts(runs)]

    table("Verdicts", ["Case", "Command", "Truth", "Runs", *_COUNTED, "Seconds a run"], rows())
    print(f"\n{_causes_named(runs)} It took {time.monotonic() - started:.0f} s.")
    wrong = [[run.case.name, run.seed, run.grade.value, run.given, run.folder] for run in runs if _is_wrong(run)]
    if wrong:
        table("Wrong runs", ["Case", "Seed", "Grade", "Given", "Folder"], wrong)
    else:
        shutil.rmtree(folder)


def _run_all(cases: Sequence[Case], seeds: Sequence[int], jobs: int, folder: Path) -> Iterator[list[Run]]:
    """The runs of each case in turn. A real server has the machine to itself."""
    simulations = [case for case in cases if not isinstance(case.server, Real)]
    pool = ThreadPoolExecutor(jobs)
    try:
        pending = [[pool.submit(_run, case, seed, folder) for seed in seeds] for case in simulations]
        for futures in pending:
            yield [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
    for case in cases:
        if isinstance(case.server, Real):
            yield [_run(case, seed, folder) for seed in seeds[:_REAL_SEEDS]]


def _run(case: Case, seed: int, parent: Path) -> Run:
    """Only a wrong run's folder is kept."""
    folder = parent / f"{case.name}-{seed}"
    started = time.monotonic()
    given = run_case(case, seed, folder)
    run = Run(case, seed, given, folder, time.monotonic() - started)
    if not _is_wrong(run):
        shutil.rmtree(folder)
    return run


def _is_wrong(run: Run) -> bool:
    return run.grade is not Grade.RIGHT


def _counts(runs: Sequence[Run]) -> list[object]:
    grades = Counter(run.grade for run in runs)
    mean_s = sum(run.seconds for run in runs) / len(runs)
    return [len(runs), *(grades[counted] for counted in _COUNTED.values()), f"{mean_s:.1f}"]


def _causes_named(runs: Sequence[Run]) -> str:
    """Out of every run with a fault, so that a miss or an inconclusive run cannot raise the share."""
    faulty = [run for run in runs if run.case.truth.verdict == "failed"]
    if not faulty:
        return "No run had a fault."
    right = sum(not _is_wrong(run) for run in faulty)
    return f"The fault was found and rightly named in {right} of {len(faulty)} runs ({right / len(faulty):.1%})."
