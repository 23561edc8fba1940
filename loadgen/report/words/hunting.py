"""What is said while a hunt goes on, and why one cannot."""

from pathlib import Path

from loadgen.errors import Inconclusive, StopReason, UsageError
from loadgen.model.endpoint import Dialect
from loadgen.model.recipe import Plan, Symptom
from loadgen.report.words import answers
from loadgen.settings.options import as_flag
from loadgen.text import one_line
from loadgen.units import plural

SURVEYING = "trying each feature alone"
EDGES_ARE_NEAR = (
    "Prompts cannot be made to an exact length here, so window-edge and block-edge come near their edges and may "
    "never hit them."
)
_SAID = 160
_NOT_ASKED = {
    "window-edge": "the server does not tell its window; state it with --context-window",
    "forced-length": "the server takes no field that forces a length",
    "one-token": "the server gives no answer so short",
    "models": "the server lists no adapter of this model",
    "apis": "no other route takes the same requests",
    "slow-reader": "answers are not streamed",
    "unstreamed": "no answer is streamed anyway",
}
_FAMILIES = {"crash": "a crash", "hang": "a hang", "drop": "a dropped connection", "error": "an error"}


def why_unsupported(feature: str, said: str | None) -> str:
    if said is not None:
        return f"refused: {one_line(said, _SAID)}"
    return _NOT_ASKED.get(feature, "this API or model has no input for it, or --param has set it")


def surveyed(features: int, unsupported: list[str]) -> str:
    rest = f" It does not take {', '.join(unsupported)}." if unsupported else ""
    return f"The server takes {plural(features, 'feature')}.{rest}"


def episode(number: int, plan: Plan, features: list[str]) -> str:
    return f"episode {number:,}: {plural(plan.size, 'request')}, {', '.join(features) or 'plain'}"


def investigating(symptom: Symptom) -> str:
    return f"looking into {_FAMILIES.get(symptom.family, 'a wrong answer')}"


def habit(check: str) -> str:
    looked = answers.looked(check.partition("/")[0])
    return f"Some answers {looked} with nothing else in flight. That counts only where other requests make it worse."


def unexplained(check: str) -> str:
    return f"Some answers {answers.looked(check)}. That did not happen again on a recheck, so it is not counted."


def spoilt_for_good() -> Inconclusive:
    return Inconclusive(
        "The server's answers have gone wrong for good.",
        "Let loadgen restart it with --server-cmd or --restart-cmd.",
        StopReason.SERVER_NOT_RECOVERED,
    )


def lost_at_the_end() -> Inconclusive:
    return Inconclusive(
        "The server had not come back when the time ran out.",
        "Let loadgen restart it with --server-cmd or --restart-cmd.",
        StopReason.SERVER_NOT_RECOVERED,
    )


def no_time_for_preflight() -> Inconclusive:
    return Inconclusive(
        "The time ran out before the server had answered preflight's requests.",
        "If it is slow to start, give a longer --duration. If it hangs, a shorter --first-token-timeout shows that.",
        StopReason.NEVER_READY,
    )


def known_elsewhere(dialect: Dialect) -> str:
    return (
        f"--known is a hunt of {dialect.model} on the {dialect.api} API. "
        "A finding that is mended here may still show there."
    )


def cannot_go_on(excuse: str | None, said: str) -> Inconclusive:
    if excuse == "quota":
        return Inconclusive(f"The key's allowance ran out: {one_line(said)}", "Use another key.", StopReason.QUOTA)
    return Inconclusive(f"The client was the limit: {one_line(said)}", "Lower --max-concurrency.")


def no_features() -> UsageError:
    return UsageError("No feature is left to hunt with.", "Check --only and --skip. burst needs a concurrency of 4.")


def not_a_hunt(folder: Path, command: str) -> UsageError:
    return UsageError(f"--known: {folder} is a {command}, not a hunt.", "Give the folder of an earlier hunt.")


def judges_no_rates(option: str) -> UsageError:
    message = f"A hunt judges each request by itself, so it takes no {as_flag(option)}."
    return UsageError(message, "Set an error aside with --allow. For speed and error rates, use soak.")
