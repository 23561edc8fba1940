"""How a data file was read. Nothing is guessed or left out without a word."""

from collections.abc import Iterable, Iterator

from loadgen.errors import UsageError
from loadgen.text import either
from loadgen.units import plural
from loadgen.workload.data.builder import DEFAULT_OUTPUT
from loadgen.workload.data.columns import Role
from loadgen.workload.data.fields import column_flag, listed, quoted
from loadgen.workload.data.file import DataFile, Head
from loadgen.workload.data.layouts import Layout
from loadgen.workload.data.row import Form, Origin
from loadgen.workload.data.timing import Clue, Timing
from loadgen.workload.textfile import UTF_8

_MOST_NAMES = 12
_MOST_WAYS = 3
_PROMPTS = {
    Form.LINE: "each line",
    Form.TEXT: "{}",
    Form.LENGTH: "synthetic text, sized by {}",
    Form.IDS: "synthetic text, as long as the token ids in {}",
    Form.MESSAGES: "the messages in {}",
    Form.EXAMPLE: "the messages in {}, up to the answer",
    Form.FIRST_QUESTION: "the first question in {}",
    Form.TURNS: "each of the {}",
    Form.BODY: "the request's {}",
}
_UNITS = {"days": "days", "s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_CLUES = {
    Clue.NAME: "its name",
    Clue.SIZE: "the size of its numbers",
    Clue.FORMAT: "the file's format",
    Clue.STEPS: "the steps between its rows",
}
_OWN_MODEL = " A model is kept only if the server lists it and --model is not given."
_FLAG_UNITS = ("s", "ms", "us", "ns")


def how_read(file: DataFile, head: Head, output_given: bool) -> Iterator[str]:
    """`output_given`: --output-tokens replaces the file's lengths."""
    prompts = _ways(map(_prompt, head.origins))
    outputs = "--output-tokens" if output_given else _ways(map(_output, head.origins))
    opening = f"Read as {_layout(file.layout)}. " if file.path else ""
    yield f"{opening}Prompt: {prompts}. Answer length: {outputs}."
    if head.timed:
        yield _times(file.reading.timing)
    if sent := _names(origin.sent for origin in head.origins):
        has_model = any("model" in origin.sent for origin in head.origins)
        yield f"Sent along from the rows: {sent}.{_OWN_MODEL if has_model else ''}"
    in_prompts = {key for origin in head.origins for key in origin.prompt}
    if unused := _names(tuple(key for key in origin.unused if key not in in_prompts) for origin in head.origins):
        yield f"Columns not used: {unused}. Choose others with --column ROLE=NAME."
    if any(origin.form is Form.IDS for origin in head.origins):
        yield "Token ids belong to one tokenizer, so text of the same length is sent instead."


def unclear_times(timing: Timing) -> UsageError | None:
    """Why the times cannot be followed as they are."""
    if timing.rivals:
        flags = either([column_flag(Role.TIMESTAMP, name) for name in timing.rivals])
        return UsageError(f"{either(list(map(quoted, timing.rivals)))} could give the times.", f"Choose with {flags}.")
    if timing.clue is not Clue.NONE:
        return None
    message = f"The unit of {quoted(timing.column)} cannot be told from its usual step, which is {timing.step:,g}."
    return UsageError(message, f"Give it with --time-unit {either(_FLAG_UNITS)}.")


def only_for_files(flag: str) -> UsageError:
    return UsageError(f"{flag} says how to read a data file, and none is given.", "Add --data FILE, or leave it out.")


def _layout(layout: Layout) -> str:
    words = str(layout.syntax)
    if layout.encoding != UTF_8:
        words += f" in {layout.encoding}"
    if layout.header and layout.header.line > 1:
        words += f", passing over {plural(layout.header.line - 1, 'line')} above its header"
    return words


def _prompt(origin: Origin) -> str:
    return _PROMPTS[origin.form].format(" + ".join(map(quoted, origin.prompt)))


def _output(origin: Origin) -> str:
    if not origin.output:
        return "no limit" if origin.form is Form.BODY else f"{DEFAULT_OUTPUT} tokens, the default"
    return f"that of the answer in {quoted(origin.output)}" if origin.measured else quoted(origin.output)


def _times(timing: Timing) -> str:
    if doubt := unclear_times(timing):
        return f"Times are not followed. {doubt.message} {doubt.hint}"
    opening = f"{'Pauses' if timing.delays else 'Times'}, which replay follows: {quoted(timing.column)}"
    if timing.clue is Clue.DATES:
        return f"{opening}, as dates."
    if timing.clue is Clue.FLAG:
        return f"{opening}, in {_UNITS[timing.unit]}."
    return f"{opening}, in {_UNITS[timing.unit]}, going by {_CLUES[timing.clue]}. --time-unit overrules that."


def _ways(ways: Iterable[str]) -> str:
    """Rows of one file may differ."""
    distinct = list(dict.fromkeys(ways))
    more = len(distinct) - _MOST_WAYS
    return ", or ".join(distinct[:_MOST_WAYS]) + (f", or {plural(more, 'other')}" if more > 0 else "")


def _names(groups: Iterable[tuple[str, ...]]) -> str:
    return listed(dict.fromkeys(name for group in groups for name in group), _MOST_NAMES)
