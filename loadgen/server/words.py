"""What each word of a prompt costs, by the server's own tokenizer. It is asked once, and never under load."""

from itertools import pairwise
from statistics import fmean

from msgspec.structs import replace

from loadgen.model.endpoint import Calibration
from loadgen.model.job import Job
from loadgen.net.client import Http
from loadgen.protocols import bodies
from loadgen.server.discover import tokenize
from loadgen.server.probe import Solo
from loadgen.workload import exact, prompts

_MARK = "7"  # stands between the words. No tokenizer joins a digit to letters.
_MOST_COST = 9  # each is stored as one digit


async def with_word_costs(http: Http, job: Job, counted: list[Solo]) -> Calibration | None:
    """None without a tokenizer route, or if it does not explain how the `counted` prompts were counted."""
    spaced = await _costs(http, job, " ")
    if not spaced:
        return None
    average = round(fmean(map(int, spaced[: len(prompts.WORDS)])), 4)
    # Whether a prompt's first word has a space before it is up to the template and the tokenizer.
    for opening in filter(None, (await _costs(http, job, ""), spaced)):
        bare = replace(job.calibration, overhead=0, tokens_per_word=average, word_costs=spaced, opening_costs=opening)
        overheads = {(solo.record.input_tokens or 0) - exact.count(_words_of(solo), bare) for solo in counted}
        if len(overheads) == 1 and min(overheads) >= 0:
            if set(spaced + opening) == {"1"}:
                bare = replace(bare, word_costs="", opening_costs="")
            return replace(bare, overhead=min(overheads))
    return None


async def _costs(http: Http, job: Job, space: str) -> str:
    """All words go in one text. Its first gap holds no word, and so shows what a mark itself costs."""
    mark = " " + _MARK
    text = mark + mark + "".join(space + word + mark for word in prompts.VOCABULARY)
    tokens = await tokenize(http, job.dialect, text)
    marks = [place for place, token in enumerate(tokens) if token == tokens[-1]]
    if len(marks) != len(prompts.VOCABULARY) + 2:
        return ""
    empty, *gaps = (later - earlier for earlier, later in pairwise(marks))
    costs = [gap - empty for gap in gaps]
    return "".join(map(str, costs)) if all(1 <= cost <= _MOST_COST for cost in costs) else ""


def _words_of(solo: Solo) -> list[str]:
    return bodies.prompt_in(solo.request.body).split()
