"""`--max-duration`, `--max-total-tokens` and `--max-restarts` are for the whole sweep. Each ramp gets what is left."""

from loadgen.model.sweep import Cell
from loadgen.report.words import stops
from loadgen.runner.sweep.plan import Options
from loadgen.settings.options import Settings

_SHORTEST_S = 0.001  # less than this is nothing


def what_is_left(settings: Settings, cells: list[Cell], spent_s: float, continued: Cell | None) -> Options:
    """A ramp that is `continued` counts its own past again. Raises `Inconclusive` when a budget has run out."""
    left: Options = {}
    own = continued or Cell(id=0, settings={})
    if settings.max_duration:
        seconds = settings.max_duration - spent_s
        if seconds < _SHORTEST_S:
            raise stops.out_of_time()
        left["max_duration"] = seconds + own.duration_s
    if settings.max_total_tokens:
        tokens = settings.max_total_tokens - sum(cell.tokens for cell in cells)
        if tokens <= 0:
            raise stops.out_of_tokens()
        left["max_total_tokens"] = tokens + own.tokens
    if settings.max_restarts is not None:
        restarts = settings.max_restarts - sum(cell.restarts for cell in cells)
        left["max_restarts"] = max(0, restarts) + own.restarts
    return left
