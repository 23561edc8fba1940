"""Choose the tools and images of a request, and work out the tokens that they add to its prompt.

Only the server knows that cost. Preflight sends the fewest and the most tools, and the smallest and the largest
image, and reads the server's counts. Costs in between are interpolated.
"""

import json
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from loadgen.model.endpoint import Calibration
from loadgen.model.format import Json
from loadgen.workload import tools
from loadgen.workload.images import Size, image_part, noise_url
from loadgen.workload.lengths import Length
from loadgen.workload.profile import Kind

# Costs are guessed from these for a server that gives no counts, and in a preview.
_CHARACTERS_A_TOKEN = 3  # of JSON
_PIXELS_A_TOKEN = 28 * 28  # as for Qwen-VL and Claude. Few models need more tokens.
_GUESSED_PARTS = 2  # a guess takes at most half of the window, so that a wrong one leaves a prompt

_SLACK_TOKENS = 8  # the tool that is asked for may have a longer name, and parts may be joined by line breaks
_TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")  # servers refuse them without tools


class Attachments(NamedTuple):
    """Adds the tools and images of one request to its fields and its content."""

    tools: list[Json] = []
    images: tuple[Size, ...] = ()

    def params(self, params: Json, kind: Kind) -> Json:
        if not kind.tools:
            return params
        if not self.tools:
            return {name: value for name, value in params.items() if name not in _TOOL_OPTIONS}
        params = {"tools": self.tools} | params
        if "tool_choice" in params:
            params["tool_choice"] = tools.spelt_choice(params["tool_choice"])
        return params

    def content(self, text: str, key: str) -> str | list[Json]:
        if not self.images:
            return text
        images = [image_part(noise_url(size, f"{key} {place}")) for place, size in enumerate(self.images)]
        return [{"type": "text", "text": text}, *images]  # the text comes first, to keep a shared prefix


def draw(kind: Kind, rng: Random, window: int) -> Attachments:
    offered = tools.made_up(kind.tools.draw(rng, window)) if isinstance(kind.tools, Length) else kind.tools or []
    if not kind.images:
        return Attachments(offered)
    count = kind.images.count.draw(rng, window)
    return Attachments(offered, tuple(kind.images.size.draw(rng) for _ in range(count)))


def ask(params: Json, kind: Kind, rng: Random) -> str:
    """Return a sentence that asks for one of the tools, or nothing if none may be called."""
    choice = params.get("tool_choice")
    if not (kind.tools and "tools" in params) or choice == "none":
        return ""
    return tools.ask_for(tools.chosen_name(choice) or rng.choice(tools.names_of(params["tools"])))


def largest(kind: Kind) -> Attachments:
    images = (kind.images.size.high,) * int(kind.images.count.high) if kind.images else ()
    return Attachments(kind.most_tools, images)


def to_measure(kind: Kind) -> Iterator[tuple[str, Attachments]]:
    """Yield each end of each range alone, with the name under which its cost is stored."""
    if kind.tools:
        for offered in (kind.fewest_tools, kind.most_tools):
            yield _tools_key(kind, offered), Attachments(tools=offered)
    if kind.images:
        for size in (kind.images.size.low, kind.images.size.high):
            yield _image_key(size), Attachments(images=(size,))


def _tools_key(kind: Kind, offered: list[Json]) -> str:
    return f"tools/{len(offered)}/{kind.name}"


def _image_key(size: Size) -> str:
    return f"image/{size}"


class Cost(NamedTuple):
    """A cost is the number of tokens that tools and images add to a prompt."""

    tools: int = 0
    images: int = 0
    most: int = 0  # an upper bound for both, since a model that tiles its images counts in steps
    measured: bool = False


def cost_of(attached: Attachments, kind: Kind, calibration: Calibration) -> Cost:
    if not (attached.tools or attached.images):
        return Cost()
    known = calibration.measured
    if any(key not in known for key, _ in to_measure(kind)):
        return _guessed(attached, calibration.window)
    of_tools = of_images = 0.0
    most = _SLACK_TOKENS
    if attached.tools:
        ends = {len(end): known[_tools_key(kind, end)] for end in (kind.fewest_tools, kind.most_tools)}
        of_tools = _interpolate(ends, len(attached.tools))
        most += max(ends.values())
    if kind.images:
        ends = {end.pixels: known[_image_key(end)] for end in (kind.images.size.low, kind.images.size.high)}
        of_images = sum(_interpolate(ends, size.pixels) for size in attached.images)
        most += len(attached.images) * (max(ends.values()) + 1)
    return Cost(round(of_tools), round(of_images), most, measured=True)


def _interpolate(ends: dict[int, int], place: int) -> float:
    low = min(ends)
    high = max(ends)
    return ends[low] + (ends[high] - ends[low]) * (place - low) / max(1, high - low)


def _guessed(attached: Attachments, window: int) -> Cost:
    room = window // _GUESSED_PARTS
    of_tools = min(room, len(json.dumps(attached.tools)) // _CHARACTERS_A_TOKEN)
    of_images = min(room - of_tools, sum(size.pixels // _PIXELS_A_TOKEN + 1 for size in attached.images))
    return Cost(of_tools, of_images, of_tools + of_images)
