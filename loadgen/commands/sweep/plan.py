"""Every cell's options, read and checked before anything starts."""

import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.commands.sweep.grid import PARAM, Lists, make_grid, param_key, read_lists, repeated
from loadgen.commands.sweep.summary import cell_label
from loadgen.config.options import Settings, as_flag, names_in
from loadgen.config.parse import INHERITABLE, completed, parse_options, parse_values, to_stored
from loadgen.config.placeholders import fill, names_in_command, stand_ins
from loadgen.config.secrets import Screen, is_name
from loadgen.error_text import REDACTED
from loadgen.errors import UsageError
from loadgen.masking import Guess, Redactor, names_a_secret
from loadgen.model.sweep import NAME, Dimension, Grid, StoredSweep, Values, cells_of, loading
from loadgen.net.client import tls_context
from loadgen.server.probe import make_target
from loadgen.session.lifecycle import SEED_BITS
from loadgen.session.session import Command
from loadgen.session.start import differs_on_resume, other_command, to_compare
from loadgen.store.state import load_state
from loadgen.store.sweep import find_sweep, read_sweep

# What the user must mend before a sweep starts. Each of these is exit 2.


def in_cell(values: Values, error: UsageError) -> UsageError:
    shown = {name: value for name, value in values.items() if not names_a_secret(name)}
    return UsageError(f"In the cell {cell_label(shown)}: {error.message}", error.hint)


def resume_with_out() -> UsageError:
    return UsageError("--resume cannot be combined with --out.", "A resumed sweep stays in its folder.")


def command_not_stored(name: str, given: Collection[str]) -> UsageError:
    flag = as_flag("restart_cmd" if "restart_cmd" in given else "server_cmd")
    message = f"This sweep puts {{{name}}} into {flag}, and a command is never taken from a stored file."
    return UsageError(message, f"Give {flag} again, with {{{name}}} in it.")


def secret_not_stored(option: str) -> UsageError:
    return UsageError(f"{as_flag(option)} held a secret, which was not stored.", f"Give {as_flag(option)} again.")


# A grid and its command into sweep.json, less their secrets, and back again as far as that is safe.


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
    return {each.name: given.get(each.name) or _inherited_command(each, placeholders) for each in stored}


def differs(name: str) -> UsageError:
    return UsageError(f"--grid {name} differs from the sweep that is being resumed.", "Give it as it was.")


def _inherited_command(dimension: Dimension, placeholders: Sequence[str]) -> tuple[str, ...]:
    into_command = dimension.name in placeholders  # by the user's command, whatever the file says
    for value in dimension.values:
        if REDACTED in value or (into_command and not _INERT.fullmatch(value)):
            message = f"The values of {dimension.name} are secret or go into a command, so no stored file may set them."
            raise UsageError(message, f"Give --grid {dimension.name}=… again.")
    return dimension.values


# Every cell's options, read and checked before anything starts.


Options = dict[str, object]  # as the user gave them, since each cell parses them anew
COMMANDS = ("server_cmd", "restart_cmd")
_SWEEPS_OWN = ("out", "junit", "notify", "resume")
_SEEDS = 2**63


class PlannedCell(NamedTuple):
    id: int
    options: Options
    settings: Settings

    @property
    def command(self) -> str | None:
        return self.settings.server_cmd or self.settings.restart_cmd

    @property
    def configuration(self) -> tuple[str | None, ...]:
        return self.command, self.settings.model, self.settings.api


class Earlier(NamedTuple):
    folder: Path
    stored: StoredSweep


@dataclass(frozen=True)
class SweepPlan:
    ramp: Command
    settings: Settings  # the sweep's own, with the placeholders still in its command
    seed: int
    grid: Grid  # as it may be shown
    cells: list[PlannedCell]
    secrets: list[str]  # of every cell
    earlier: Earlier | None

    @property
    def redact(self) -> Redactor:
        return Redactor(self.secrets)


def plan_sweep(ramp: Command, url: str, asked: Mapping[str, object]) -> SweepPlan:
    options = {name: value for name, value in asked.items() if value is not None}
    lists = read_lists(options.pop("grid", None))
    earlier = _earlier(options)
    if earlier:
        options = _inherited(earlier.stored, options) | options
    settings = _own_settings(ramp, url, options)
    if earlier:
        lists = _resumed_lists(earlier.stored, lists, settings)
    grid = make_grid(lists, settings)
    seed = _seed(settings, earlier)
    cells = list(_cells(ramp, settings, options, grid, seed))
    _check_distinct(grid, cells)
    hidden = _secrets(settings, cells)
    plan = SweepPlan(ramp, settings, seed, shown_grid(grid, hidden), cells, hidden, earlier)
    if earlier:
        _check_unchanged(plan, earlier)
    return plan


def stored_settings(plan: SweepPlan, folder: Path) -> Options:
    settings = plan.settings
    stored = to_stored(settings, plan.ramp.options, folder, plan.redact)
    for name in settings.given(*COMMANDS):
        shown = shown_command(getattr(settings, name), plan.grid, settings.model)
        stored[name] = plan.redact.in_request(shown)
    return stored


def _own_settings(ramp: Command, url: str, options: Options) -> Settings:
    """What cannot be combined is found in the cells, where the grid has added its part."""
    if unknown := options.keys() - names_in(ramp.options):
        parse_options(NAME, ramp.options, url, {name: options[name] for name in unknown}, None)
    settings = parse_values(options | {"url": url})
    if settings.curl:
        settings = completed(settings)
    if settings.resume and settings.out:
        raise resume_with_out()
    target = make_target(settings)
    if settings.cacert:
        tls_context(target)
    return settings


def _seed(settings: Settings, earlier: Earlier | None) -> int:
    seed = earlier.stored.run.seed if earlier else settings.seed
    return secrets.randbits(SEED_BITS) if seed is None else seed


def _cells(ramp: Command, settings: Settings, options: Options, grid: Grid, seed: int) -> Iterator[PlannedCell]:
    shared = {name: value for name, value in options.items() if name not in _SWEEPS_OWN}
    workloads: dict[tuple[str, ...], int] = {}
    for number, values in enumerate(cells_of(grid), 1):
        # Rivals get the same prompts. Other workloads get others, or a server's cache would answer them.
        place = workloads.setdefault(tuple(values[dimension.name] for dimension in loading(grid)), len(workloads))
        own = shared | {"seed": (seed + place) % _SEEDS} | _commands(settings, values)
        own |= _set_by_grid(settings, grid, values)
        try:
            parsed = parse_options(NAME, ramp.options, settings.url, own, None)
            known = ramp.prepare(parsed).settings.known_bodies
        except UsageError as error:
            raise in_cell(values, error) from None
        yield PlannedCell(number, own, parsed.but(known_bodies=known))


def _commands(settings: Settings, values: Values) -> Options:
    return {name: fill(getattr(settings, name), values) for name in settings.given(*COMMANDS)}


def _set_by_grid(settings: Settings, grid: Grid, values: Values) -> Options:
    options: Options = {each.option: values[each.name] for each in grid if each.option}
    if pairs := [f"{param_key(each)}={values[each.name]}" for each in grid if each.option == PARAM]:
        options[PARAM] = {**settings.param, **_params(pairs)}
    return options


def _params(pairs: list[str]) -> Mapping[str, object]:
    return parse_values({"url": "", PARAM: pairs}).param


def _check_distinct(grid: Grid, cells: list[PlannedCell]) -> None:
    """Two spellings may mean one value, as 1k and 1024 do."""
    for dimension in grid:
        if dimension.in_command:
            continue
        meant = {
            values[dimension.name]: _meaning(dimension, cell.settings)
            for values, cell in zip(cells_of(grid), cells, strict=True)
        }
        for one, other in combinations(meant, 2):
            if meant[one] == meant[other]:
                raise repeated(dimension.name, one, other)


def _meaning(dimension: Dimension, settings: Settings) -> str:
    value = getattr(settings, str(dimension.option))
    return repr(value[param_key(dimension)] if dimension.option == PARAM else value)


def _secrets(settings: Settings, cells: list[PlannedCell]) -> list[str]:
    without_commands = settings.but(server_cmd=None, restart_cmd=None)  # the cells have them, filled in
    every = [without_commands, *(cell.settings for cell in cells)]
    return list(dict.fromkeys(secret for each in every for secret in make_target(each).secrets))


# Resuming.


def _earlier(options: Options) -> Earlier | None:
    if "resume" not in options:
        return None
    path = Path(str(parse_values({"url": "", "resume": options["resume"]}).resume))
    folder = find_sweep(path)
    if not folder:
        other = load_state(path)
        raise other_command(other.folder, other.run.command, NAME)
    return Earlier(folder, read_sweep(folder))


def _inherited(stored: StoredSweep, asked: Options) -> Options:
    given = stored.run.given_options
    inherited = {name: value for name, value in given.items() if name in INHERITABLE and value is not None}
    if "curl" in asked:  # it gives the body again
        inherited.pop("body", None)
    for name, value in inherited.items():
        if name not in asked and REDACTED in str(value):
            raise secret_not_stored(name)
    return inherited


def _resumed_lists(stored: StoredSweep, given: Lists, settings: Settings) -> Lists:
    placeholders = names_in_command(settings.server_cmd or settings.restart_cmd or "")
    for dimension in stored.grid:
        if dimension.in_command and dimension.name not in placeholders:
            raise command_not_stored(dimension.name, stored.run.given)
    return inherited_lists(stored.grid, given, placeholders)


def _check_unchanged(plan: SweepPlan, earlier: Earlier) -> None:
    """A scheduler repeats the whole command line, so an option may be given again as long as it is the same."""
    for now, then in zip(plan.grid, earlier.stored.grid, strict=True):
        if now != then:
            raise differs(now.name)
    stored = stored_settings(plan, earlier.folder)
    before = earlier.stored.run.settings | {"seed": plan.seed}
    for name in to_compare(plan.settings, earlier.folder):
        if stored.get(name) != before.get(name):
            raise differs_on_resume(name)
