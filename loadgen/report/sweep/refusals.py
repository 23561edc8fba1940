"""What the user must mend before a sweep starts. Each of these is exit 2."""

from collections.abc import Collection

from loadgen.errors import UsageError
from loadgen.masking import names_a_secret
from loadgen.model.sweep import Values
from loadgen.report.sweep.words import label
from loadgen.settings.options import as_flag


def in_cell(values: Values, error: UsageError) -> UsageError:
    shown = {name: value for name, value in values.items() if not names_a_secret(name)}
    return UsageError(f"In the cell {label(shown)}: {error.message}", error.hint)


def resume_with_out() -> UsageError:
    return UsageError("--resume cannot be combined with --out.", "A resumed sweep stays in its folder.")


def command_not_stored(name: str, given: Collection[str]) -> UsageError:
    flag = as_flag("restart_cmd" if "restart_cmd" in given else "server_cmd")
    message = f"This sweep puts {{{name}}} into {flag}, and a command is never taken from a stored file."
    return UsageError(message, f"Give {flag} again, with {{{name}}} in it.")


def secret_not_stored(option: str) -> UsageError:
    return UsageError(f"{as_flag(option)} held a secret, which was not stored.", f"Give {as_flag(option)} again.")
