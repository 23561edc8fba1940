"""Before any load: prove that the request is valid and the idle server works, and learn how it counts."""

from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from loadgen.errors import UsageError
from loadgen.experiments.contact import Contact
from loadgen.experiments.plan import BODY_COPY, Plan, Workload, check_fit
from loadgen.experiments.rig import Rig
from loadgen.model import Api, Calibration, Dialect, Json, Request
from loadgen.net.url import Address, parse_url
from loadgen.protocols.faults import is_too_long, is_unreadable
from loadgen.results import journal
from loadgen.results.incident import scrub_body
from loadgen.server.calibrate import fit_counts, negotiate, ruler
from loadgen.server.discover import Discovery
from loadgen.server.probe import Solo
from loadgen.settings import Settings
from loadgen.text import one_line
from loadgen.workload import prompts
from loadgen.workload.body import Repeated

_WRITTEN = ("text_input", "max_tokens", "stream")


def choose_api(settings: Settings, needed: Api | None) -> Api | None:
    """The flag, the URL and the requests themselves may each name it, and must agree."""
    address = parse_url(settings.url)
    named = {"--api": settings.api, "the URL": address.api, "the request body": needed}
    said = {who: api for who, api in named.items() if api}
    if address.openai and "triton" in said.values():
        said["the URL"] = address.api or "chat"
    if len(set(said.values())) > 1:
        claims = ", but ".join(f"{who} is for {api}" for who, api in said.items())
        raise UsageError(f"The protocols differ: {claims}.", "Give just the server's host and port.")
    return next(iter(said.values()), None)


def choose_model(settings: Settings, address: Address, in_body: object = None) -> str | None:
    if settings.model and isinstance(in_body, str) and in_body != settings.model:
        raise UsageError(
            f"--body asks for the model {in_body}, and is sent unchanged.", "Drop --model, or edit the file."
        )
    return settings.model or address.model or (in_body if isinstance(in_body, str) else None)


async def preflight(rig: Rig, plan: Plan) -> Workload:
    settings, address = rig.settings, parse_url(rig.settings.url)
    api = choose_api(settings, plan.api)
    contact = Contact(rig, api, choose_model(settings, address, api != "triton" and plan.fields.get("model")))
    found = await contact.discover()
    dialect, calibration = found.dialect, rig.job.calibration
    _settle_dialect(rig, plan, dialect, address, chosen=bool(api))
    _settle_window(rig, plan, found)
    check_fit(plan.workload(rig.job.seed, calibration))
    plain = await contact.control(dialect, found.models)
    for notice in (*found.notices, *plan.notices):
        rig.warn(notice)
    rig.progress.doing("checking the workload")
    forced = await negotiate(rig.prober, lambda request: contact.send(lambda: request), plain)
    if not forced.ok:
        await contact.fail("control", forced)
    # Lengths are judged only once the workload's own samples have shown that they are honoured.
    honours_length, calibration.honours_length = calibration.honours_length, False
    samples = _samples(rig, plan.workload(rig.job.seed, calibration, found.models))
    if forced.record.token_source == "server" and samples and not plan.body:
        request, words = ruler(rig.prober, max(sample.input_tokens for sample in samples))
        measured = await _prove(contact, request)
        fit_counts(calibration, forced.record.input_tokens or 0, words, measured.record.input_tokens or 0)
    _save(rig, plan, found)
    for sample in _samples(rig, plan.workload(rig.job.seed, calibration, found.models)):
        honours_length &= _learn(rig, plan, await _prove(contact, sample))
    if not (closing := await contact.send(rig.prober.control)).ok:
        await contact.fail("sample", solo=closing)
    calibration.honours_length = honours_length
    if not honours_length and not plan.body:
        rig.warn("This server does not force answer lengths, so answers may be shorter than asked.")
    _save(rig, plan, found)
    rig.progress.note(_describe(dialect, calibration))
    return plan.workload(rig.job.seed, calibration, found.models)


async def rejoin(rig: Rig, dialect: Dialect, calibration: Calibration, mend: bool) -> Discovery:
    """Preflight for requests that an earlier run has proved: find the server, and send only the control."""
    address = parse_url(rig.settings.url)
    model = choose_model(rig.settings, address) or dialect.model
    contact = Contact(rig, choose_api(rig.settings, dialect.api), model, mend)
    rig.job.calibration = calibration
    found = await contact.discover()
    now = {name: getattr(found.dialect, name) for name in ("model", "root", "server", "version")}
    await contact.control(replace(dialect, **now), found.models, adapt=False)
    rig.save_run(dialect=msgspec.to_builtins(rig.job.dialect), calibration=msgspec.to_builtins(calibration))
    return found


def stored_learning(run: Json, folder: Path) -> tuple[Dialect, Calibration]:
    try:
        return msgspec.convert(run["dialect"], Dialect), msgspec.convert(run["calibration"], Calibration)
    except (KeyError, msgspec.ValidationError):
        raise UsageError(f"{folder} never got past preflight, so it sent no load.", "Start a new run.") from None


def _settle_dialect(rig: Rig, plan: Plan, dialect: Dialect, address: Address, chosen: bool) -> None:
    asked = address.stream if rig.settings.stream is None else rig.settings.stream
    if plan.body:
        if asked is not None and dialect.api != "triton" and asked != plan.body.stream:
            raise UsageError("--body is sent unchanged, and its own `stream` says otherwise.", "Edit the file instead.")
        asked = plan.body.stream = plan.body.stream if asked is None else asked
    dialect.stream = dialect.decoupled if asked is None else asked
    if dialect.api != "triton":
        if not chosen and plan.data and plan.data[1].api == "completions":
            dialect.api = "completions"
        return
    if "text_input" not in dialect.inputs:
        inputs = one_line(", ".join(dialect.inputs))
        raise UsageError(
            f"The model {dialect.model} takes {inputs}, not text_input.", "Name the ensemble with --model."
        )
    for params in plan.params():
        rig.prober.params |= {k: v for k, v in params.items() if dialect.inputs.get(k) and k not in _WRITTEN}
        if not plan.body and (foreign := {"model", "response_format"} & params.keys() - dialect.inputs.keys()):
            raise UsageError(
                f"Triton's generate endpoint has no `{foreign.pop()}` field.", "Use an OpenAI endpoint for it."
            )
    if not dialect.decoupled:
        rig.warn(f"The model {dialect.model} is not decoupled, so it cannot stream and has no TTFT.")


def _settle_window(rig: Rig, plan: Plan, found: Discovery) -> None:
    calibration = rig.job.calibration
    asked = (plan.profile and plan.profile.context_window) or rig.settings.context_window
    calibration.window, calibration.window_known = asked or found.window or 8192, bool(asked or found.window)
    if asked and rig.settings.context_window not in (None, asked):
        rig.warn(f"The profile's context_window of {asked:,} comes before --context-window.")
    if asked and found.window and asked > found.window:
        rig.warn(f"The window is set to {asked:,} tokens, but the server says {found.window:,}.")
    if not calibration.window_known and not plan.body:
        rig.warn("The server does not tell its context window; assuming 8,192. Set it with --context-window.")


def _samples(rig: Rig, workload: Workload) -> list[Request]:
    if isinstance(workload, Repeated):
        return [workload.request]
    return workload.samples(10**6)  # well clear of the controls' indexes


async def _prove(contact: Contact, request: Request) -> Solo:
    """A request that is refused by a server which stays well is the user's to mend."""
    send = partial(contact.send, lambda: request)
    if (solo := await send()).ok:
        return solo
    probe = await contact.rig.probe()
    if probe["state"] != "recovered":
        await contact.fail("sample", solo, "request", probe)
    record, said = solo.record, one_line(solo.record.error or "", 500)
    if record.outcome not in ("stalled", "timeout") and (await send()).ok:
        await contact.fail("sample", solo, "chance", probe)
    unfit = is_too_long(said) or record.status == 413
    refused = record.outcome == "server_error" and not record.output_tokens and (unfit or is_unreadable(said))
    if record.outcome == "rejected" or refused:
        hint = "Check the fields that you added, with --param, a profile or --body."
        if unfit:
            hint = "Use shorter lengths, or state the real limit with --context-window."
        what = f"{request.kind}: {request.input_tokens:,} tokens in, {request.output_tokens or 'any number'} out"
        raise UsageError(f"The server refuses this request even when idle ({what}): {said}", hint)
    await contact.fail("sample", solo, "request", probe)


def _learn(rig: Rig, plan: Plan, solo: Solo) -> bool:
    """Take in a sample's answer. False if it was forced and still came short."""
    request, record, calibration = solo.request, solo.record, rig.job.calibration
    counted = record.input_tokens or request.input_tokens
    if plan.body:
        plan.body.input_tokens = counted
    elif abs(counted - request.input_tokens) > 0.03 * request.input_tokens + 4:
        rig.warn(f"A prompt built for {request.input_tokens:,} tokens was counted as {counted:,} by the server.")
    if record.warning:
        calibration.idle_warnings.append(record.warning.partition(":")[0])
    share = 0.9 if record.token_source == "server" else 0.6
    return not request.forced or (record.output_tokens or 0) >= share * (request.output_tokens or 0) - 2


def _save(rig: Rig, plan: Plan, found: Discovery) -> None:
    workload, calibration = plan.stored(), rig.job.calibration
    if plan.body:
        workload |= {"input_tokens": plan.body.input_tokens, "stream": plan.body.stream}
        try:
            journal.write_atomically(
                rig.fold.folder / BODY_COPY, scrub_body(plan.body.body or b"", rig.job.target.secrets)
            )
        except OSError as error:
            raise journal.disk_error(error, rig.fold.folder) from None
    least = prompts.tokens_for(prompts.MIN_WORDS, calibration)
    kinds = plan.profile.requests if plan.profile else []
    if any(kind.input_tokens.bounds(calibration.window)[0] < least for kind in kinds):
        rig.warn(f"With this server's template a prompt has at least {least} tokens; shorter ones are raised to that.")
    dialect = msgspec.to_builtins(rig.job.dialect)
    rig.save_run(
        workload=workload, dialect=dialect, calibration=msgspec.to_builtins(calibration), models=found.models[:200]
    )


def _describe(dialect: Dialect, calibration: Calibration) -> str:
    server = " ".join(filter(None, (dialect.server, dialect.version))) or "the server"
    window = f", window {calibration.window:,}" if calibration.window_known else ""
    how = "streaming" if dialect.stream else "not streaming"
    return f"Testing {dialect.model or 'the default model'} on {server} ({dialect.api}, {how}{window})."
