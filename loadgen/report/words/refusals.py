"""What the user must mend, once options and files have been read. Each of these is exit 2."""

import shlex
from pathlib import Path

from loadgen.errors import TooLong, Unfit, UsageError
from loadgen.model.request import Request
from loadgen.protocols.table import LISTED
from loadgen.settings.options import as_flag
from loadgen.store.folder import is_a_sweep
from loadgen.store.sweep import find_sweep
from loadgen.text import one_line

_SHORT = 120  # of a server's words, where they only show that the address is wrong
_LONG = 500  # where they are the explanation
_LIST = 300


# The address and the server.


def protocols_differ(claims: dict[str, str]) -> UsageError:
    """`claims`: by "flag", "url" or "body", the protocol that each names."""
    speakers = {"flag": "--api", "url": "the URL", "body": "the request body"}
    said = ", but ".join(f"{speakers[who]} is for {api}" for who, api in claims.items())
    return UsageError(f"The protocols differ: {said}.", "Give just the server's host and port.")


def port_taken(base: str) -> UsageError:
    message = f"Something already answers at {base}, so --server-cmd would not be what is tested."
    return UsageError(message, "Stop it first, or use another port.")


def could_not_listen(said: str) -> UsageError:
    message = f"--server-cmd could not take its port: {one_line(said, _LONG)}"
    return UsageError(message, "Stop whatever holds it, or use another port.")


def command_not_run(said: str) -> UsageError:
    return UsageError(f"--server-cmd could not be run: {said}", "Check the command in a shell.")


def untrusted(base: str, said: str) -> UsageError:
    return UsageError(f"The certificate of {base} is not trusted: {said}", "Pass --cacert FILE, or --insecure.")


def not_https(base: str) -> UsageError:
    if base.startswith("grpc"):
        return UsageError(f"{base} does not speak TLS.", "Use grpc:// instead.")
    return UsageError(f"{base} does not speak HTTPS.", "Use http:// instead.")


def not_http(base: str) -> UsageError:
    if base.startswith("grpc"):
        return UsageError(f"{base} does not speak gRPC.", "Use the gRPC port (Triton's is 8001), or try grpcs://.")
    hint = "If it is Triton's gRPC port, add --api triton-grpc. Otherwise use the HTTP port, or try https://."
    return UsageError(f"{base} does not speak HTTP/1.1.", hint)


def no_api(url: str, status: int | None, said: str) -> UsageError:
    return UsageError(
        f"No inference API answers at {url} (HTTP {status}: {one_line(said, _SHORT)}).",
        f"Check the port and the path, or name the protocol with --api {LISTED}.",
    )


def credentials(said: str) -> UsageError:
    hint = "Pass a valid key with --api-key or LOADGEN_API_KEY, or its header with -H."
    return UsageError(f"The server refused the credentials: {one_line(said)}", hint)


def unknown_model(said: str, models: tuple[str, ...]) -> UsageError:
    listed = f" It lists: {one_line(', '.join(models), _LIST)}." if models else ""
    return UsageError(f"The server does not know the model: {one_line(said, _LONG)}", f"Name one with --model.{listed}")


def missing_inputs(said: str) -> UsageError:
    return Unfit(f"The model needs more inputs: {one_line(said, _LONG)}", "Give each with --param NAME=VALUE.")


# The workload.


def refused_when_idle(request: Request, said: str, too_long: bool) -> UsageError:
    what = f"{request.kind}: {request.input_tokens:,} tokens in, {request.output_tokens or 'any number'} out"
    hint = "Check the fields that you added, with --param, a profile or --body."
    if too_long:
        hint = "Use shorter lengths, or state the real limit with --context-window."
    kind = TooLong if too_long else Unfit
    return kind(f"The server refuses this request even when idle ({what}): {one_line(said, _LONG)}", hint)


def takes_no_images(kind: str, said: str) -> UsageError:
    return Unfit(
        f"The server does not take the images of {kind}: {one_line(said, _LONG)}",
        "Serve a vision model (llama.cpp: --mmproj; vLLM: --limit-mm-per-prompt), or send fewer images or none.",
    )


def takes_no_tools(kind: str, said: str) -> UsageError:
    return Unfit(
        f"The server does not take the tools of {kind}: {one_line(said, _LONG)}",
        "Start it for tool calls (llama.cpp: --jinja; vLLM: --enable-auto-tool-choice and --tool-call-parser), "
        "or change the profile's tools and tool_choice.",
    )


def bodies_have_lengths() -> UsageError:
    message = "Every kind of this profile is a body, which has its own lengths."
    return UsageError(message, "Use --param max_tokens=N, or add a kind with input_tokens and output_tokens.")


def prompt_cut(built: int, counted: int) -> UsageError:
    message = (
        f"The server silently cut a prompt of about {built:,} tokens to {counted:,}, so that length is not tested."
    )
    return TooLong(message, "Use shorter prompts, or start the server with a larger context window.")


def body_names_model(model: str) -> UsageError:
    message = f"The body asks for the model {one_line(model)}, and is sent unchanged."
    return UsageError(message, "Drop --model, or change the body with --param model=NAME in its place.")


def body_sets_stream() -> UsageError:
    hint = "Change it with --param stream=true or --param stream=false instead."
    return Unfit("The body is sent unchanged, and its own `stream` says otherwise.", hint)


def bad_param(problem: str) -> UsageError:
    return UsageError(f"--param: {problem}.")


def wrong_content(option: str, wanted: str) -> UsageError:
    return UsageError(f"{option} takes a path or a {wanted}.")


def grace_alone() -> UsageError:
    return UsageError("--grace counts from the end of --duration.", "Add --duration, or use --timeout.")


def too_few_rows(rows: int, concurrency: int) -> UsageError:
    message = f"{rows} requests cannot reach a concurrency of {concurrency}."
    return UsageError(message, "Add -n or --duration to repeat the file.")


def not_built_in(names: list[str]) -> UsageError:
    return UsageError("--yaml needs a built-in profile.", f"Built in: {', '.join(names)}.")


# Stored runs and incidents.


def not_a_recording(path: Path) -> UsageError:
    if find_sweep(path):
        return is_a_sweep(path)
    hint = "Give a run's folder, or one of its incidents: RUN/incidents/001."
    return UsageError(f"{path} is neither an incident nor a run.", hint)


def stores_bad_option(path: object, error: UsageError) -> UsageError:
    return UsageError(f"{path} is damaged: it stores {error.message}")


def never_past_preflight(folder: Path) -> UsageError:
    return UsageError(f"{folder} never got past preflight, so it sent no load.", "Start a new run.")


def no_requests(folder: Path) -> UsageError:
    return UsageError(f"{folder} holds no request to send again.", "Start a new run.")


def no_workload(folder: Path) -> UsageError:
    hint = "If it has incidents, give one of those: RUN/incidents/001."
    return UsageError(f"{folder} stores no workload that can be sent again.", hint)


def data_changed(path: Path) -> UsageError:
    return UsageError(f"The run's data file {path} is missing or has changed.", "Put the original back.")


def window_shrank(longest: int, window: int) -> UsageError:
    message = f"A request of {longest:,} tokens cannot fit this server's context window of {window:,}."
    return UsageError(message, "Start the server with the window that the original had.")


def only_a_ramp_judges(path: Path) -> UsageError:
    message = f"{path} failed by a backlog or a silent cut, which only a ramp looks for."
    return UsageError(message, "Run the ramp again, with --start at its failing level.")


def decay_needs_time(path: Path) -> UsageError:
    return UsageError(f"{path} failed by slowing down, which only a soak can judge.", "Run the soak again.")


def only_for_traces(option: str) -> UsageError:
    return UsageError(f"{as_flag(option)} is for traces. An incident or a run is sent exactly as it was.")


def attempts_of_trace() -> UsageError:
    return UsageError("--attempts is for an incident or a run.", "Replay the trace once, then replay that run.")


def no_timestamps(name: object) -> UsageError:
    return UsageError(f"{name} has no timestamps to follow.", f"Send it with: loadgen run URL --data {name} -c 8")


def out_of_order(name: object) -> UsageError:
    return UsageError(f"The rows of {name} are not in time order.", "Sort them by timestamp, oldest first.")


def not_a_path() -> UsageError:
    return UsageError("shrink takes the path of a run or an incident.", "For a summary, give its run_dir.")


def nothing_to_shrink(path: Path) -> UsageError:
    return UsageError(f"{path} holds no failure to shrink.", "Give a run that failed, or an incident.")


def slo_cannot_shrink() -> UsageError:
    return UsageError("An SLO miss belongs to the whole load, so it cannot be shrunk.", "Use `loadgen replay`.")


def too_many_to_shrink(count: int, most: int) -> UsageError:
    hint = "Shrink one of its incidents, or send it whole with `loadgen replay`."
    return UsageError(f"shrink takes up to {most:,} requests; this run has {count:,}.", hint)


def other_command(folder: Path, stored: str, asked: str) -> UsageError:
    return UsageError(f"{folder} is a {stored}, not a {asked}.", "Resume it with its own command.")


def already_finished(folder: Path) -> UsageError:
    return UsageError(f"{folder} has already finished.", f"See it with: loadgen report {folder}")


def differs_on_resume(option: str) -> UsageError:
    return UsageError(f"{as_flag(option)} differs from the run that is being resumed.", "Leave it out.")


def bad_tolerance(error: ValueError) -> UsageError:
    return UsageError(f"--tolerance: {error}.")


def hunts_do_not_compare(folder: Path) -> UsageError:
    return UsageError(
        f"{folder} is a hunt, which has no levels or timings to compare.",
        f"To see which of its findings still show, run `loadgen hunt URL --known {shlex.quote(str(folder))}`.",
    )


def hunt_is_no_recording(folder: Path) -> UsageError:
    kept = [*sorted(folder.glob("findings/*")), *sorted(folder.glob("unconfirmed/*"))]
    hint = f"Give one of its failures, such as {kept[0]}." if kept else "It met no failure, so it kept none."
    return UsageError(f"{folder} is a hunt, which keeps only the requests of its failures.", hint)


def keys_not_stored(names: list[str]) -> UsageError:
    return UsageError(
        f"The run did not store its secret in {one_line(', '.join(names))}.",
        "Give its --param or --curl flags again, as they were.",
    )
