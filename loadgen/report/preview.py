"""`loadgen profiles NAME|FILE`: what a profile or a data file would send."""

import json
import math
from bisect import bisect_right
from collections import Counter
from itertools import islice
from statistics import quantiles

from loadgen.model import BLOCK, Request, Source
from loadgen.protocols.bodies import flatten
from loadgen.text import one_line
from loadgen.units import plural, show_duration
from loadgen.workload.profile import Profile

SAMPLE = 1000
_BINS = 8
_BAR = 40


def describe_profile(profile: Profile) -> list[str]:
    lines = [one_line(profile.description, 400), ""] if profile.description else []
    total = sum(kind.weight for kind in profile.requests)
    for kind in profile.requests:
        lengths = f"input {kind.input_tokens}; output {kind.output_tokens}"
        lines.append(f"{one_line(kind.name, 40)} ({kind.weight / total:.0%}): {lengths}")
        stored = kind.model_dump(
            mode="json", exclude_defaults=True, exclude={"name", "weight", "input_tokens", "output_tokens"}
        )
        lines += [f"    {key}: {one_line(json.dumps(value, ensure_ascii=False), 100)}" for key, value in stored.items()]
    return [*lines, ""]


def describe_sample(source: Source, window: int) -> list[str]:
    inputs, outputs, examples, counts, span = [], [], list[str](), Counter[str](), 0.0
    for item in islice(source.requests(BLOCK, 0, 1), SAMPLE):
        if not isinstance(item, Request):
            counts[f"skipped ({item.reason.replace('_', ' ')})"] += 1
            continue
        inputs.append(item.input_tokens)
        outputs += [item.output_tokens] if item.output_tokens else []
        counts["clipped to fit"] += item.clipped
        span = item.at
        if len(examples) < 3:
            opening = one_line(flatten(item.messages)[:200], 56)
            examples.append(f"  {item.input_tokens:,} in, {item.output_tokens or 'any'} out: {opening}")
    has_more = len(inputs) + counts.total() - counts["clipped to fit"] == SAMPLE
    title = [
        ("The first " if has_more else "") + plural(len(inputs), "request"),
        f"with a context window of {window:,}",
    ]
    title += [f"{count:,} {what}" for what, count in counts.items() if count]
    title += [f"over {show_duration(span)}"] if span else []
    histograms = [*_histogram("Input tokens", inputs), *_histogram("Output tokens", outputs)]
    return [", ".join(title) + ".", *histograms, "", "It begins:", *examples]


def _histogram(title: str, values: list[int]) -> list[str]:
    if not values:
        return []
    low, high = min(values), max(values)
    cuts = quantiles(values * 2, n=100, method="inclusive")
    lines = ["", f"{title}: min {low:,}, median {cuts[49]:,.0f}, p99 {cuts[98]:,.0f}, max {high:,}"]
    # Lengths with a long tail get bins that grow.
    spread = [
        low * (high / low) ** (n / _BINS) if high > 8 * low else low + (high - low) * n / _BINS for n in range(_BINS)
    ]
    edges = sorted({round(edge) for edge in spread})
    counts = Counter(bisect_right(edges, value) - 1 for value in values)
    for place, start in enumerate(edges):
        end = edges[place + 1] - 1 if place + 1 < len(edges) else high
        bar = "█" * math.ceil(_BAR * counts[place] / max(counts.values()))
        lines.append(f"  {f'{start:,}..{end:,}' if end > start else f'{start:,}':>16}  {bar} {counts[place]:,}")
    return lines
