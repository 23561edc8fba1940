"""What the server says of itself, and what the user asked for, as one endpoint."""

from collections.abc import Iterator

from msgspec.structs import replace

from loadgen.model.endpoint import ASSUMED_WINDOW, Calibration, Dialect, Endpoint
from loadgen.model.format import Json
from loadgen.protocols.bodies import is_streamed
from loadgen.protocols.discovery import Discovery
from loadgen.protocols.table import DEFAULT, protocol_named
from loadgen.report.words import notices, refusals
from loadgen.server.discover import Quest, make_quest
from loadgen.server.suitability import able_to_send, check_suits, unplaced_fields
from loadgen.settings.options import Settings
from loadgen.workload.workloads import BodyWorkload, DataWorkload, Workload


def quest_for(settings: Settings, workload: Workload) -> Quest:
    if isinstance(workload, BodyWorkload):
        quest = _quest_for_body(settings, workload.fields)
    else:
        quest = _quest_for_mix(settings, workload.own_bodies())
    check_suits(settings, workload, protocol_named(quest.api or DEFAULT.name))
    return quest


def _quest_for_body(settings: Settings, body: Json) -> Quest:
    quest = make_quest(settings, able_to_send(settings, body))
    named = protocol_named(quest.api or DEFAULT.name).model_in(body | settings.param)
    if settings.model and named is not None and named != settings.model:
        raise refusals.body_names_model(named)
    return quest._replace(model=quest.model or named)


def _quest_for_mix(settings: Settings, bodies: list[Json]) -> Quest:
    """A profile's bodies are all for one protocol. They may ask different models, so --model can be none of theirs."""
    if not bodies:
        return make_quest(settings)
    quest = make_quest(settings, able_to_send(settings, bodies[0]))
    named = map(protocol_named(quest.api or DEFAULT.name).model_in, bodies)
    return quest._replace(model=quest.model or next(filter(None, named), None))


def agree(settings: Settings, quest: Quest, found: Discovery, workload: Workload) -> tuple[Endpoint, Workload]:
    dialect = _preferred(found.dialect, quest, workload)
    protocol = protocol_named(dialect.api)
    stream = quest.address.route.stream if settings.stream is None else settings.stream
    if protocol.answers_with == "vectors":
        dialect = replace(dialect, batch_size=settings.batch_size or 1)
        stream = False
    if isinstance(workload, BodyWorkload):
        workload = workload.varied(settings.param, dialect)  # only the server can say where it keeps an option
        written = is_streamed(workload.fields, protocol.streams_unasked) and not dialect.batch_size
        if stream is None:
            stream = written
        elif stream != written and not protocol.streams_by_route:
            raise refusals.body_sets_stream()
        workload = workload.but(stream=stream)
    window = stated_window(settings, workload) or found.window
    required = protocol.required(dialect, workload.params(), isinstance(workload, BodyWorkload))
    dialect = replace(dialect, stream=dialect.decoupled if stream is None else stream, required=required)
    if bodies := workload.own_bodies():
        dialect = protocol.for_body(dialect, bodies[0])
    endpoint = Endpoint(
        dialect=protocol.for_body(dialect, workload.fields) if isinstance(workload, BodyWorkload) else dialect,
        calibration=replace(calibration_for(window), max_prompt=found.max_prompt),
        models=found.models,
        adapters=found.adapters,
    )
    return endpoint, workload


def stated_window(settings: Settings, workload: Workload) -> int | None:
    return workload.window or settings.context_window


def calibration_for(window: int | None) -> Calibration:
    return Calibration(window=window or ASSUMED_WINDOW, window_known=bool(window))


def limit_notices(settings: Settings, found: Discovery, workload: Workload) -> Iterator[str]:
    if not found.dialect.decoupled:
        yield notices.cannot_stream(found.dialect.model)
    yield from unplaced_fields(found.dialect, workload)
    asked = stated_window(settings, workload)
    if asked:
        if settings.context_window not in (None, asked):
            yield notices.profile_sets_window(asked)
        if found.window and asked > found.window:
            yield notices.window_too_large(asked, found.window)


def model_notices(found: Discovery) -> Iterator[str]:
    if found.guessed:
        yield notices.model_guessed(found.models, found.dialect.model)
    if found.unlisted:
        yield notices.model_unlisted(found.models, found.dialect.model)


def _preferred(dialect: Dialect, quest: Quest, workload: Workload) -> Dialect:
    """A file of bodies goes to the route that they were written for, where the server has it."""
    if quest.api or not isinstance(workload, DataWorkload) or not workload.head.api:
        return dialect
    if protocol_named(workload.head.api).family == protocol_named(dialect.api).family:
        return replace(dialect, api=workload.head.api)
    return dialect
