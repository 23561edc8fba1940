"""What a ramp raises."""

from typing import NamedTuple


class Axis(NamedTuple):
    name: str
    label: str  # of a chart's axis
    wording: str  # of one level, in a sentence
    suffix: str = ""  # of one level, in a table
    whole: bool = True  # its levels are counts
    length: str = ""  # the field of a request that it sets, at a fixed concurrency

    def number(self, level: float) -> str:
        return f"{level:,.0f}" if self.whole else f"{level:,g}"

    def say(self, level: float) -> str:
        return self.wording.format(self.number(level))


CONCURRENCY = Axis("concurrency", "concurrency", "concurrency {}")
RATE = Axis("rate", "requests a second", "{} requests a second", "/s", whole=False)
INPUT_TOKENS = Axis("input-tokens", "prompt tokens", "{} prompt tokens", length="input_tokens")
OUTPUT_TOKENS = Axis("output-tokens", "answer tokens", "{} answer tokens", length="output_tokens")
AXES = {axis.name: axis for axis in (CONCURRENCY, RATE, INPUT_TOKENS, OUTPUT_TOKENS)}
