"""What a reader should know beside the verdict."""

from collections import Counter

from loadgen.results.fold import Fold, Tally
from loadgen.results.judge import WORKERS_HINT
from loadgen.units import plural, show_duration

_SKIPS = {
    "bad_row": "could not be read",
    "empty_row": "had no prompt or no output",
    "too_long": "did not fit the context window",
}


def notices(fold: Fold, tallies: list[Tally]) -> list[str]:
    warnings = list(fold.warnings)
    skipped = sum((tally.skipped for tally in tallies), Counter[str]())
    for reason, why in _SKIPS.items():
        if skipped[reason]:
            first = f" (first: {fold.examples[reason]})" if fold.examples.get(reason) else ""
            warnings.append(f"Skipped {plural(skipped[reason], 'row')} that {why}{first}.")
    if skipped["cap"]:
        warnings.append(f"The cap on requests in flight dropped {plural(skipped['cap'], 'request')}.")
    if clipped := fold.counts["clipped"]:
        warnings.append(f"Clipped {plural(clipped, 'row')} to fit the context window. --too-long skip leaves them out.")
    if refused := next((tally.first["too_long"] for tally in tallies if "too_long" in tally.first), None):
        warnings.append(f"Some rows were longer than estimated; their refusals are not counted: {refused.error}")
    idle = (fold.run.get("calibration") or {}).get("idle_warnings", ())
    for name, seen in fold.content.items():
        if name != "degenerate" or name not in idle:
            what = "degenerate, unlike the idle server's" if name == "degenerate" else "not valid JSON under a schema"
            warnings.append(f"{plural(seen['count'], 'answer')} {what}, such as: {seen['example']}")
    if busy := [tally for tally in tallies if tally.saturated]:
        lag, cpu = max(tally.lag_ms for tally in busy), max(tally.cpu for tally in busy)
        warnings.append(
            f"loadgen itself was busy (event loop held up {show_duration(lag / 1000)}, CPU {cpu:.0%}), "
            f"so timings are unreliable. {WORKERS_HINT}"
        )
    return warnings
