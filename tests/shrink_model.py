"""Shrinking against a predicate instead of a server."""

import json
import random
from itertools import islice

import anyio
from msgspec.structs import replace

from loadgen.experiments.shrink.edits import Editor
from loadgen.experiments.shrink.finding import finding
from loadgen.experiments.shrink.oracle import Oracle
from loadgen.experiments.shrink.reduce import Reducer
from loadgen.model import BLOCK, Calibration, Dialect
from loadgen.protocols.encode import encode
from loadgen.workload.profile_file import load_profile
from loadgen.workload.synthetic import Synthetic

DIALECT, CALIBRATION = Dialect(model="m", force_field="min_tokens"), Calibration()


def burst(profile, count, seed=0):
    requests = islice(Synthetic(load_profile(profile), seed, CALIBRATION).requests(BLOCK), count)
    return tuple(replace(encode(request, DIALECT), index=place) for place, request in enumerate(requests))


def shrink(case, bug, chance=1.0, seed=0):
    """`bug` sees what is in flight: (prompt words, body, request) for each. Returns the result and its cost."""
    rng, trials = random.Random(seed), []

    async def send(candidate):
        seen = []
        for request in candidate:
            body = json.loads(request.body)
            seen.append((len(body["messages"][0]["content"].split()), body, request))
            assert 0 < seen[-1][0] <= CALIBRATION.window - body["max_tokens"]
            assert body.get("min_tokens", 0) <= body["max_tokens"]
        width = candidate[0].ceiling or len(seen)
        trials.append(any(bug(seen[n : n + width]) for n in range(len(seen) - width + 1)) and rng.random() < chance)
        return trials[-1]

    async def main():
        if await reducer.reproduces(case):
            await reducer.reduce(case, case[0], case)

    editor = Editor(DIALECT, CALIBRATION, 0)
    reducer = Reducer(Oracle(send, editor.shape), editor, id)
    anyio.run(main)
    return reducer.state, finding(reducer.state, editor), len(trials)
