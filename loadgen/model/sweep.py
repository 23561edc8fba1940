"""The types of a sweep's sweep.json and summary.json. A cell is one combination of the values of its grid."""

from itertools import product
from typing import Literal

from msgspec import Struct

from loadgen.model.events import End
from loadgen.model.format import FORMAT
from loadgen.model.run import Run
from loadgen.model.summary import Capacity, Doubt, Verdict

NAME = "sweep"
Values = dict[str, str]  # one value for each name of the grid, as the user wrote them
Status = Literal[
    "limit",  # a level passed, and a higher one failed
    "at_least",  # a level passed, and none failed
    "erratic",  # a level passed, but the failure does not depend on the level
    "fails",  # no level passed
    "not_started",
    "too_long",
    "refused",
    "unclear",  # its ramp ended with no level decided
    "unfinished",
    "not_run",
]
MEASURED: tuple[Status, ...] = ("limit", "at_least")
TO_DO: tuple[Status, ...] = ("unfinished", "not_run")
# The options that say how large the requests are, the likeliest first.
_SIZES = ("input_tokens", "output_tokens", "concurrency", "body")


class Dimension(Struct, kw_only=True, frozen=True):
    """One `--grid` flag: a name, and the values that it takes."""

    name: str
    values: tuple[str, ...]
    option: str | None = None  # the option that it sets, if any
    in_command: bool = False  # its name is a placeholder in the server's command
    configures: bool = False  # it changes the server, and not the workload


Grid = list[Dimension]


def size_of(grid: Grid) -> Dimension | None:
    """Return the dimension that says how large the requests are."""
    by_option = {dimension.option: dimension for dimension in grid if not dimension.configures}
    return next((by_option[option] for option in _SIZES if option in by_option), None)


def cells_of(grid: Grid) -> list[Values]:
    """Return the cells in running order. A configuration's cells are together, and the size changes fastest."""
    size = size_of(grid)
    ordered = sorted(grid, key=lambda dimension: (not dimension.configures, dimension is size))
    names = [dimension.name for dimension in ordered]
    return [dict(zip(names, values, strict=True)) for values in product(*(each.values for each in ordered))]


class Unrun(Struct, kw_only=True):
    """Why a cell has no ramp of its own."""

    status: Status
    verdict: Verdict = "inconclusive"
    message: str
    hint: str = ""
    for_any_workload: bool = False
    same_as: int | None = None  # an earlier cell that this one would have ended like


class StoredSweep(Struct, kw_only=True):
    """The contents of sweep.json. Everything else is in the folders of the cells."""

    format: int = FORMAT
    run: Run
    grid: Grid  # with its secrets masked
    unrun: dict[int, Unrun] = {}
    warnings: list[str] = []
    duration_s: float = 0.0
    end: End | None = None


class Cell(Struct, kw_only=True):
    """The result for one combination of the grid's values."""

    id: int
    settings: Values
    verdict: Verdict = "inconclusive"  # its ramp's, so `failed` wherever a limit was found
    status: Status = "not_run"
    rank: int | None = None
    highest_passing_level: float | None = None
    first_failing_level: float | None = None
    capacity: Capacity | None = None
    depends_on: str | None = None
    family: str | None = None  # of its failure
    message: str = ""
    error: str | None = None  # the server's own words, where it has any
    hint: str = ""
    same_as: int | None = None
    stop_reason: str | None = None
    requests: int = 0
    tokens: int = 0
    restarts: int = 0
    duration_s: float = 0.0
    run: str | None = None

    def part(self, dimensions: Grid) -> Values:
        return {dimension.name: self.settings[dimension.name] for dimension in dimensions}


Quantity = Literal["level", "prompt_tokens", "tokens"]


class Law(Struct, kw_only=True):
    """One limit, such as a number of tokens in flight, that explains the results at every request size."""

    settings: Values  # the values for which it holds, for every dimension but the size
    quantity: Quantity
    about: float
    passes: float  # the most that passed
    fails: float  # the least that failed
    cells: list[int]
    message: str = ""


class Pick(Struct, kw_only=True):
    """The server configuration that did best."""

    settings: Values
    tied: list[Values]  # configurations that are as good everywhere
    beaten_by: list[int]  # cells that do better at their workload
    unsure: list[int]  # cells that might, since their ramps were cut short
    message: str = ""


class SweepSummary(Struct, kw_only=True):
    format: int = FORMAT
    command: str = NAME
    verdict: Verdict
    stop_reason: str
    signal: int | None
    message: str = ""
    axis: str
    grid: Grid
    cells: list[Cell]
    pick: Pick | None
    laws: list[Law]
    doubt: Doubt | None
    warnings: list[str]
    url: str
    seed: int | None
    started: str | None
    duration_s: float
    run_dir: str
    exit_code: int = 0
    next_command: str | None = None
    report: str | None = None


def configuring(grid: Grid) -> Grid:
    """Return the dimensions that change the server."""
    return [dimension for dimension in grid if dimension.configures]


def loading(grid: Grid) -> Grid:
    """Return the dimensions that change the workload."""
    return [dimension for dimension in grid if not dimension.configures]


def grouped(cells: list[Cell], dimensions: Grid) -> list[list[Cell]]:
    """Group the cells that have the same values in these dimensions. The groups keep the order of the cells."""
    groups: dict[tuple[str, ...], list[Cell]] = {}
    for cell in cells:
        groups.setdefault(tuple(cell.part(dimensions).values()), []).append(cell)
    return list(groups.values())
