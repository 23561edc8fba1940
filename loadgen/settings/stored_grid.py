"""A grid and its command into sweep.json, less their secrets, and back again as far as that is safe."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from loadgen.errors import UsageError
from loadgen.masking import REDACTED, Guess, Redactor, names_a_secret
from loadgen.model.sweep import Dimension, Grid
from loadgen.settings.grid import Lists
from loadgen.settings.placeholders import fill, stand_ins
from loadgen.settings.screen import Screen, is_name

# All that a stored file may put into a command. Any other word could be a program, a path or an address.
_INERT = re.compile(r"\d+(\.\d+)?[kKmM]?|on|off|true|false")


def shown_grid(grid: Grid, secrets: Sequence[str]) -> Grid:
    """A value labels its cells, so one that reads as a name is shown unless its place says that it is secret."""
    hidden = [secret for secret in secrets if not isinstance(secret, Guess) or _may_be_key(secret)]
    redact = Redactor(hidden)

    def shown(dimension: Dimension, place: int, value: str) -> str:
        if names_a_secret(dimension.name) or value in hidden or redact(value) != value:
            return f"{REDACTED} {place}"
        return value

    return [
        replace(each, values=tuple(shown(each, place, value) for place, value in enumerate(each.values, 1)))
        for each in grid
    ]


def _may_be_key(text: str) -> bool:
    return bool(re.fullmatch(r"[!-~]{8,}", text)) and not is_name(text)


def shown_command(command: str, grid: Grid, model: str | None) -> str:
    """With its placeholders, which the screen would hide."""
    numbers = stand_ins(command, [dimension.name for dimension in grid])
    shown = Screen(model).command(fill(command, numbers))
    for name, number in numbers.items():
        shown = shown.replace(number, f"{{{name}}}")
    return shown


def inherited_lists(stored: Grid, given: Lists, placeholders: Sequence[str]) -> Lists:
    """For a resume. What is given again comes first."""
    names = [dimension.name for dimension in stored]
    for name in given:
        if name not in names:
            raise differs(name)
    return {each.name: given.get(each.name) or _inherited(each, placeholders) for each in stored}


def differs(name: str) -> UsageError:
    return UsageError(f"--grid {name} differs from the sweep that is being resumed.", "Give it as it was.")


def _inherited(dimension: Dimension, placeholders: Sequence[str]) -> tuple[str, ...]:
    into_command = dimension.name in placeholders  # by the user's command, whatever the file says
    for value in dimension.values:
        if REDACTED in value or (into_command and not _INERT.fullmatch(value)):
            message = f"The values of {dimension.name} are secret or go into a command, so no stored file may set them."
            raise UsageError(message, f"Give --grid {dimension.name}=… again.")
    return dimension.values
