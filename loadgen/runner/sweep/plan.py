"""Every cell's options, read and checked before anything starts."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from loadgen.errors import UsageError
from loadgen.masking import REDACTED, Redactor
from loadgen.model.sweep import NAME, Dimension, Grid, StoredSweep, Values, cells_of, loading
from loadgen.net.client import tls_context
from loadgen.report.sweep import refusals as sweep_refusals
from loadgen.report.words import refusals
from loadgen.runner.command import Command
from loadgen.runner.opening import SEED_BITS
from loadgen.runner.resume import to_compare
from loadgen.server.access import make_target
from loadgen.settings import stored_grid
from loadgen.settings.grid import PARAM, Lists, make_grid, param_key, read_lists, repeated
from loadgen.settings.options import Settings, names_in
from loadgen.settings.parse import completed, parse_options, parse_values
from loadgen.settings.placeholders import fill, names_in_command
from loadgen.settings.stored import INHERITABLE, to_stored
from loadgen.store.fold import load_fold
from loadgen.store.sweep import find_sweep, read_sweep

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
class Plan:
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


def plan_sweep(ramp: Command, url: str, asked: Mapping[str, object]) -> Plan:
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
    plan = Plan(ramp, settings, seed, stored_grid.shown_grid(grid, hidden), cells, hidden, earlier)
    if earlier:
        _check_unchanged(plan, earlier)
    return plan


def stored_settings(plan: Plan, folder: Path) -> Options:
    settings = plan.settings
    stored = to_stored(settings, plan.ramp.options, folder, plan.redact)
    for name in settings.given(*COMMANDS):
        shown = stored_grid.shown_command(getattr(settings, name), plan.grid, settings.model)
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
        raise sweep_refusals.resume_with_out()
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
            raise sweep_refusals.in_cell(values, error) from None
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
        other = load_fold(path)
        raise refusals.other_command(other.folder, other.run.command, NAME)
    return Earlier(folder, read_sweep(folder))


def _inherited(stored: StoredSweep, asked: Options) -> Options:
    given = stored.run.given_options
    inherited = {name: value for name, value in given.items() if name in INHERITABLE and value is not None}
    if "curl" in asked:  # it gives the body again
        inherited.pop("body", None)
    for name, value in inherited.items():
        if name not in asked and REDACTED in str(value):
            raise sweep_refusals.secret_not_stored(name)
    return inherited


def _resumed_lists(stored: StoredSweep, given: Lists, settings: Settings) -> Lists:
    placeholders = names_in_command(settings.server_cmd or settings.restart_cmd or "")
    for dimension in stored.grid:
        if dimension.in_command and dimension.name not in placeholders:
            raise sweep_refusals.command_not_stored(dimension.name, stored.run.given)
    return stored_grid.inherited_lists(stored.grid, given, placeholders)


def _check_unchanged(plan: Plan, earlier: Earlier) -> None:
    """A scheduler repeats the whole command line, so an option may be given again as long as it is the same."""
    for now, then in zip(plan.grid, earlier.stored.grid, strict=True):
        if now != then:
            raise stored_grid.differs(now.name)
    stored = stored_settings(plan, earlier.folder)
    before = earlier.stored.run.settings | {"seed": plan.seed}
    for name in to_compare(plan.settings, earlier.folder):
        if stored.get(name) != before.get(name):
            raise refusals.differs_on_resume(name)
