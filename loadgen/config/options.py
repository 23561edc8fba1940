"""The options, in the groups that commands choose from."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Final, Literal

from pydantic import ConfigDict, Field
from pydantic.fields import FieldInfo

from loadgen.config import values
from loadgen.config.values import Columns, File, FileOrContent, Level, Seconds, Wait, WebUrl
from loadgen.model.trial import AXES
from loadgen.protocols.table import LISTED
from loadgen.units import show_duration
from loadgen.workload.body import Pasted
from loadgen.workload.features.table import NAMES
from loadgen.workload.profile import Count, Strict, Tokens, Window

_MOST_WORKERS = 1024
_MOST_INPUTS = 2048  # in one request, as OpenAI allows
HUNT_CONCURRENCY = 64
AUTO: Final = "auto"
Workers = Annotated[Annotated[Count, Field(le=_MOST_WORKERS)] | Literal["auto"], Field(union_mode="left_to_right")]


@dataclass(frozen=True)
class Spelling:
    """How an option looks on the command line."""

    metavar: str = ""  # none, for a switch
    alias: str = ""
    negatable: bool = False

    @staticmethod
    def of(field: FieldInfo) -> "Spelling":
        return next(item for item in field.metadata if isinstance(item, Spelling))


def flag(default: Any, metavar: str, text: str, alias: str = "", negatable: bool = False) -> Any:
    field: Any = Field(default, description=text)
    field.metadata.append(Spelling(metavar, alias, negatable))
    return field


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def describe(field: FieldInfo) -> str:
    """An option's help, with its default."""
    default = field.default
    if type(default) not in (int, float, str):
        return str(field.description)
    if Spelling.of(field).metavar == "T":
        default = show_duration(default)
    elif isinstance(default, float):
        default = f"{default:g}"
    return f"{field.description} Default: {default}."


class Options(Strict):
    model_config = ConfigDict(frozen=True)
    panel: ClassVar[str]  # its heading in --help


class TargetOptions(Options):
    panel = "Target"
    api: values.Api | None = flag(None, "API", f"{LISTED}. Default: discovered.")
    model: str | None = flag(None, "NAME", "The model to ask for. Default: discovered.")
    api_key: values.ApiKey | None = flag(None, "KEY", "Sent as a bearer token. Default: $LOADGEN_API_KEY.")
    header: values.Headers = flag([], "'NAME: VALUE'", "An extra header.", "-H")
    cacert: File | None = flag(None, "FILE", "Trust the certificates in this PEM file.")
    insecure: bool = flag(False, "", "Do not check the server's certificate.")
    proxy: WebUrl | None = flag(None, "URL", "An HTTP proxy. Never taken from the environment.")


class WorkloadOptions(Options):
    panel = "Workload"
    profile: FileOrContent | None = flag(None, "NAME|FILE", "See `loadgen profiles`. Default: mixed-length.")
    input_tokens: Tokens | None = flag(None, "N", "Prompt length: 512, 100..900 or 80%..95%.")
    body: FileOrContent | None = flag(None, "FILE", "One JSON body, sent byte for byte but for any --param.")
    curl: File | None = flag(None, "FILE|-", "A pasted curl line: its path, headers and body. It is never run.")
    data: FileOrContent | None = flag(None, "FILE", "Requests from a trace, data set or prompt file, in order.")


class RequestOptions(Options):
    panel = "Workload"
    stream: bool | None = flag(None, "", "Stream the answers. Default: where the server can.", negatable=True)
    output_tokens: Tokens | None = flag(None, "N", "Answer length: 512, 100..900 or 10%.")
    param: values.Params = flag({}, "KEY=VALUE", "A field for every request body: JSON, text, or null for none.")
    batch_size: Annotated[Count, Field(le=_MOST_INPUTS)] | None = flag(
        None, "N", "For embeddings, the inputs in each request. Default: 1."
    )
    context_window: Window | None = flag(None, "N", "Default: the server's, or 8192.")
    seed: values.Seed | None = flag(None, "N", "The same seed sends the same bytes. Default: random.")
    too_long: Literal["clip", "skip"] = flag("clip", "clip|skip", "For a file's rows that cannot fit the window.")
    skip_bad_rows: bool = flag(False, "", "Skip and count a file's unreadable rows instead of stopping.")
    column: Columns = flag({}, "ROLE=NAME", "A file's column: prompt, input_tokens, output_tokens or timestamp.")
    time_unit: Literal["s", "ms", "us", "ns"] | None = flag(None, "s|ms|us|ns", "Of a file's times. Default: inferred.")


class RampOptions(Options):
    panel = "Ramp"
    axis: values.AxisName = flag("concurrency", "AXIS", f"What to raise: {', '.join(AXES)}.")
    range: values.Range | None = flag(None, "LOW..HIGH", "The lowest and the highest level to try.")
    start: values.AxisLevel | None = flag(None, "LEVEL", "Look near this level first, such as last night's limit.")
    max_concurrency: Level = flag(256, "N", "The highest concurrency to try.")
    levels: values.Levels | None = flag(None, "1,8,64", "Climb these levels instead of 1, 2, 4, ...")
    concurrency: Level | None = flag(None, "N", "On a length axis, keep this many in flight. Default: 1.", "-c")
    arrivals: Literal["poisson", "constant", "bursty"] = flag(
        None, "KIND", "On the rate axis: poisson, constant or bursty. Default: poisson with an SLO, or else constant."
    )
    rounds: Count = flag(3, "N", "Requests for each user at each level.")
    level_duration: Seconds | None = flag(None, "T", "Hold each level this long instead.")
    resolution: values.Resolution | None = flag(
        None, "N|PERCENT", "Stop narrowing when the bracket is this wide. Default: 1, or 5% for a rate."
    )


class ThinkOptions(Options):
    panel = "Load"
    think_time: values.ThinkTimeText | None = flag(
        None, "T", "Each user pauses between requests and turns: 2s, 1s..5s."
    )


class PaceOptions(Options):
    panel = "Load"
    concurrency: Level | None = flag(None, "N", "Keep this many requests in flight. Default: 1.", "-c")
    rate: values.Rate | None = flag(None, "R", "Or send this many a second, whatever the answers do.")
    arrivals: Literal["poisson", "constant", "bursty"] = flag(
        "poisson", "KIND", "With --rate: poisson, constant or bursty."
    )


class ExtentOptions(Options):
    panel = "Load"
    requests: Count | None = flag(None, "N", "Stop after this many requests.", "-n")
    duration: Seconds | None = flag(None, "T", "Stop sending after this long: 90s, 15m, 8h.")
    grace: Wait | None = flag(None, "T", "After --duration, wait only this long for open requests.")
    max_in_flight: Level = flag(4096, "N", "With --rate or a trace, drop and count requests beyond this.")


class SoakOptions(Options):
    panel = "Soak"
    on_failure: Literal["stop", "continue"] = flag("continue", "stop|continue", "What a failure does to the soak.")
    max_decay: values.Growth = flag(1.0, "PERCENT", "Fail if the server gets this much slower. 1.0 is 100%.")


class HuntOptions(Options):
    panel = "Hunt"
    duration: Seconds | None = flag(None, "T", "Hunt for this long, shrinking included: 5m, 8h. Default: 1h.")
    max_concurrency: Level = flag(HUNT_CONCURRENCY, "N", "The most requests to have in flight.")
    only: values.Features = flag([], "FEATURE,...", f"Hunt with only these of: {', '.join(sorted(NAMES))}.")
    skip: values.Features = flag([], "FEATURE,...", "Leave these features out.")
    known: File | None = flag(None, "RUN", "An earlier hunt. Its findings are tried again, and fail this one no more.")


class ResumeOptions(Options):
    panel = "Resuming"
    resume: File | None = flag(None, "RUN", "Continue a run that was killed, with its stored settings.")


class ReplayOptions(Options):
    panel = "Replay"
    attempts: Count = flag(1, "N", "How many times to send an incident or a run.")
    speed: values.Speed = flag(1.0, "X", "Play this many times faster.")
    max_gap: Wait = flag(60.0, "T", "Cap each idle gap, after --speed.")


class ShrinkOptions(Options):
    panel = "Shrink"
    max_trials: Count = flag(400, "N", "Stop after this many trials and keep the best case.")


class ScaleOptions(Options):
    panel = "Load"
    workers: Workers | None = flag(
        None,
        "N|auto",
        "Send from this many processes. auto adds some when one is the limit, as ramps and short runs do.",
    )
    ray: str | None = flag(None, "ADDRESS", "Run the workers on this Ray cluster.")
    batch_reads: bool | None = flag(
        None, "", "Read several tokens at a time, to save CPU. Default: under pressure.", negatable=True
    )


class BudgetOptions(Options):
    panel = "Budgets"
    max_duration: Seconds | None = flag(None, "T", "Stop after this long in all.")
    max_restarts: values.Restarts | None = flag(None, "N", "Restart the server at most N times.")
    max_total_tokens: Count | None = flag(None, "N", "Stop after this many input and output tokens.")


class JudgingOptions(Options):
    panel = "Judging"
    max_error_rate: values.ErrorRate = flag(0.0, "SHARE", "The share of requests that may fail: 0.01 or 1%.")
    allow: values.Allowed = flag([], "OUTCOME|TEXT", "Do not count this outcome or check, or errors with this text.")
    slo: values.Slos = flag([], "SLO", "An objective to hold, such as 'ttft.p99<2s'.")
    stall_timeout: Seconds = flag(60.0, "T", "The longest gap between tokens.")
    first_token_timeout: Seconds = flag(600.0, "T", "The longest wait for the first token.")
    timeout: Seconds = flag(1800.0, "T", "The longest whole request.")
    check_content: bool | None = flag(
        None,
        "",
        "Add canaries and look for cross-talk (default in soak and hunt), or turn off every check of answers.",
        negatable=True,
    )


class HuntWorkloadOptions(WorkloadOptions):
    """The same options, as a hunt reads them."""

    profile: FileOrContent | None = flag(None, "NAME|FILE", "Lay the features over this profile's lengths and fields.")
    body: FileOrContent | None = flag(None, "FILE", "Lay the features over this JSON body.")
    data: FileOrContent | None = flag(None, "FILE", "Lay the features over the first requests of this file.")


class HuntJudgingOptions(JudgingOptions):
    max_error_rate: values.ErrorRate = flag(None, "SHARE", "Not in a hunt, which judges each request by itself.")
    slo: values.Slos = flag([], "SLO", "Not in a hunt, where being slow is no failure.")
    stall_timeout: Seconds = flag(None, "T", "The silence that is a hang. Default: 10s to 1m, by --duration.")
    first_token_timeout: Seconds = flag(None, "T", "The same. If both are given, the longer holds.")


class ServerOptions(Options):
    panel = "Server"
    server_cmd: str | None = flag(None, "CMD", "Start the server with this, restart it, and end it.")
    restart_cmd: str | None = flag(None, "CMD", "Restart a server run elsewhere: 'docker restart llm'.")
    wait_ready: Wait | None = flag(None, "T", "Wait this long for the server to come up.")
    recovery_timeout: Wait | None = flag(None, "T", "Wait for recovery. Default: 30s; 20m with a command.")
    server_log: File | None = flag(None, "FILE", "The server's log, to quote after a failure.")
    metrics_url: WebUrl | None = flag(None, "URL", "Prometheus metrics. Default: the target's /metrics.")


class OutputOptions(Options):
    panel = "Output"
    out: File | None = flag(None, "DIR", "A new or empty folder for the run. Default: a dated folder under runs/.")
    junit: values.JunitFile | None = flag(None, "FILE", "Also write the result as JUnit XML.")
    notify: WebUrl | None = flag(None, "URL", "POST JSON here at the first failure, for each finding, and at the end.")


Groups = tuple[type[Options], ...]
SENDING: Groups = (TargetOptions, WorkloadOptions, RequestOptions)
PACING: Groups = (PaceOptions, ThinkOptions, ExtentOptions, ScaleOptions)
EVERYWHERE: Groups = (BudgetOptions, JudgingOptions, ServerOptions, OutputOptions)


def names_in(groups: Groups) -> list[str]:
    return [name for group in groups for name in group.model_fields]


class Settings(
    TargetOptions,
    WorkloadOptions,
    RequestOptions,
    PaceOptions,
    RampOptions,
    ThinkOptions,
    ExtentOptions,
    SoakOptions,
    HuntOptions,
    ResumeOptions,
    ReplayOptions,
    ShrinkOptions,
    ScaleOptions,
    BudgetOptions,
    JudgingOptions,
    ServerOptions,
    OutputOptions,
):
    """All groups. Those that a command does not take have their defaults."""

    url: str
    source: FileOrContent | None = None  # a command's first argument, where it has two
    pasted: Pasted | None = None  # with --curl, of which `body` is the meaning
    known_bodies: tuple[object, ...] = ()  # decoded, once the workload has been read, since they may hold keys
    private_texts: tuple[str, ...] = ()  # prompts that no file of this run may quote

    def given(self, *names: str) -> list[str]:
        """Those of `names` that the user set."""
        return [name for name in names if name in self.model_fields_set]

    def but(self, **changes: object) -> "Settings":
        return self.model_copy(update=changes)
