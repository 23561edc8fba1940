"""What a reader should know beside the verdict."""

from pathlib import Path

from loadgen.protocols.discovery import some_of
from loadgen.report.words.reasons import WORKERS_HINT
from loadgen.text import one_line
from loadgen.units import plural, show_duration

REPEATS_PROMPT = "The body repeats one prompt, so a prefix cache may make the server look faster."
FILE_REPEATED = "The file ran out and was repeated, so a prefix cache may make the server look faster."
ROWS_OUT_OF_ORDER = "Some rows are out of time order; each is sent right after the one before it."
READ_IN_BATCHES = "To keep up, streams were read several tokens at a time. Only ITL is affected: it is from a sample."
CUTS_UNSEEN = "The server counts no tokens, so a prompt that it cuts would pass, and so would an answer a tenth short."
LENGTHS_NOT_FORCED = "This server does not force answer lengths, so answers may be shorter than asked."
NO_KNOWN_METRIC = "--metrics-url gave no metric that loadgen knows."
REPLAYS_OWN_PROMPTS = "This incident holds a user's own prompts."
HOLDS_OWN_PROMPTS = "This incident holds your own prompts. Read bodies/ before you share it."

_SKIPS = {
    "bad_row": "could not be read",
    "empty_row": "had no prompt or no output",
    "too_long": "did not fit the context window",
}
SKIP_REASONS = (*_SKIPS, "cap")


def converted(path: Path) -> str:
    return f"{path} is not plain UTF-8, which servers need. It was converted, and otherwise left."


def model_guessed(models: tuple[str, ...], model: str | None) -> str:
    return f"The server lists {len(models)} models; using {model}. --model picks another."


def model_unlisted(models: tuple[str, ...], model: str | None) -> str:
    return f"The server does not list {model}; it lists {some_of(models)}."


def cannot_stream(model: str | None) -> str:
    return f"The model {model} is not decoupled, so it cannot stream and has no TTFT."


def profile_sets_window(window: int) -> str:
    return f"The profile's context_window of {window:,} comes before --context-window."


def window_too_large(asked: int, told: int) -> str:
    return f"The window is set to {asked:,} tokens, but the server says {told:,}."


def window_assumed(window: int) -> str:
    return f"The server does not tell its context window; assuming {window:,}. Set it with --context-window."


def window_learned(window: int) -> str:
    return f"The server refuses more than {window:,} tokens, so that is taken as its context window."


def window_by_cut(window: int) -> str:
    return f"The server silently cuts prompts to {window:,} tokens, so that is taken as its context window."


def edge_kept_clear(margin: int) -> str:
    return f"Prompts cannot be counted exactly on this server, so requests keep {margin:,} tokens clear of its window."


def prompts_capped(most: int) -> str:
    return f"The server takes prompts of up to {most:,} tokens; longer ones are lowered to that."


def answers_raised(least: int) -> str:
    return f"The server refuses small limits on an answer; those below {least:,} tokens are raised to that."


def failed_by_chance(said: str) -> str:
    return f"A request failed in preflight, and the run went on because the server still answered: {one_line(said)}"


def miscounted(built: int, counted: int) -> str:
    return f"A prompt built for {built:,} tokens was counted as {counted:,} by the server."


def not_counted(what: str, kind: str) -> str:
    return f"The server counts no tokens for the {what} of {kind}, so its model may never see them."


def prompts_raised(least: int) -> str:
    return f"With this server's template a prompt has at least {least} tokens; shorter ones are raised to that."


def damaged_lines(name: str, line: int) -> str:
    return f"{name} is damaged, first at line {line}; such lines were left out."


def skipped(reason: str, count: int, example: str | None) -> str:
    if reason not in _SKIPS:
        return f"The cap on requests in flight dropped {plural(count, 'request')}."
    first = f" (first: {example})" if example else ""
    return f"Skipped {plural(count, 'row')} that {_SKIPS[reason]}{first}."


def clipped(count: int) -> str:
    return f"Clipped {plural(count, 'row')} to fit the context window. --too-long skip leaves them out."


def underestimated(said: str) -> str:
    return f"Some requests were too long for the server; their refusals are not counted: {said}"


def client_busy(lag_ms: float, cpu: float) -> str:
    return (
        f"loadgen itself was busy (event loop held up {show_duration(lag_ms / 1000)}, CPU {cpu:.0%}), "
        f"so timings are unreliable. {WORKERS_HINT}"
    )


def not_posted(event: str, problem: str) -> str:
    return f"--notify could not post the {event.replace('_', ' ')} notice: {problem}."


def not_written(what: str, error: OSError) -> str:
    return f"{what} could not be written: {error.strerror}."


def not_drawn(name: str, error: Exception) -> str:
    return f"{name} could not be drawn: {error!r}"


def more_workers(trial: int, count: int) -> str:
    return f"loadgen itself was the limit in trial {trial}, and cores were free, so it goes again with {count} workers."


def keys_lost(names: list[str]) -> str:
    listed = one_line(", ".join(names))
    return (
        f"The stored request has lost its secret in {listed}, so an error may be the fault of that, not the server's."
    )
