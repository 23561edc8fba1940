"""`loadgen sim`"""

from pathlib import Path
from typing import Annotated

import typer

from loadgen.errors import UsageError
from loadgen.sim.bugs import HELP, parse_bug
from loadgen.sim.compose import HABITS_HELP, parse_habit


def sim(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 picks a free one.")] = 8000,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="PORT", help="Serve Triton's gRPC too, on this port.")
    ] = None,
    fault: Annotated[list[str] | None, typer.Option(metavar="TRIGGER:EFFECT", help=HELP)] = None,
    habit: Annotated[list[str] | None, typer.Option(metavar="NAME", help=HABITS_HELP)] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="List an adapter beside the model. Can be repeated.")
    ] = None,
    context_window: Annotated[int, typer.Option(min=32, metavar="N", help="Longer requests are refused.")] = 8192,
    ttft_ms: Annotated[float, typer.Option(min=0, metavar="MS", help="The wait for a first token, when idle.")] = 20,
    prefill_ms: Annotated[
        float, typer.Option(min=0, metavar="MS", help="Added to that for every 1,000 uncached prompt tokens.")
    ] = 10,
    tpot_ms: Annotated[float, typer.Option(min=0, metavar="MS", help="The time for each token, when idle.")] = 2,
    batch: Annotated[
        int, typer.Option(min=1, metavar="N", help="This many in flight make everything twice as slow.")
    ] = 32,
    slots: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Serve this many at once, and queue the others.")
    ] = None,
    barrier: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="Keep a burst together: hold answers until every open connection has sent its request, "
            "but no longer than this.",
        ),
    ] = None,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="Demand this bearer token.")] = None,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Append each request that arrives, as JSON.")] = None,
    lifetime: Annotated[float | None, typer.Option(metavar="SECONDS", help="Exit after this long.")] = None,
) -> None:
    """Serve a simulated model on 127.0.0.1, over every API that loadgen speaks."""
    from loadgen.sim.config import Config
    from loadgen.sim.serve import serve

    try:
        bugs = [parse_bug(text) for text in fault or ()]
    except ValueError as error:
        raise UsageError(f"--fault: {error}.", HELP) from None
    try:
        chosen_habits = [parse_habit(name) for name in habit or ()]
    except ValueError as error:
        raise UsageError(f"--habit: {error}.", HABITS_HELP) from None
    config = Config(
        bugs=bugs,
        habits=chosen_habits,
        window=context_window,
        ttft_ms=ttft_ms,
        prefill_ms=prefill_ms,
        tpot_ms=tpot_ms,
        batch=batch,
        slots=slots,
        barrier_s=barrier,
        api_key=api_key,
        log=log,
        adapters=tuple(adapter or ()),
    )
    try:
        serve(port, config, lifetime, grpc_port)
    except OSError as error:
        raise UsageError(f"Cannot serve on port {port}: {error.strerror}.", "Choose another --port or --log.") from None
