"""Single requests outside a trial. Only a generation says whether a server works."""

from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.load.exchange import Exchange, Sender
from loadgen.model import BROKEN, SILENT, Job, Json, Record, Request
from loadgen.net.client import Http
from loadgen.protocols.encode import encode
from loadgen.workload import prompts

_ASK = "reply with only the word yes"
CONTROL_WORDS = 10


class Solo(NamedTuple):
    request: Request
    record: Record
    reasoned: bool
    retry_after: float

    @property
    def ok(self) -> bool:
        return self.record.outcome == "ok"

    @property
    def state(self) -> str:
        """What a probe's outcome says is left of the server."""
        outcome = self.record.outcome
        if outcome in ("ok", "throttled"):
            return "recovered" if self.ok else outcome
        return "down" if outcome in BROKEN else "hung" if outcome in SILENT else "erroring"


class Prober:
    """Its requests are in index block 0, which no trial uses."""

    def __init__(self, job: Job, http: Http, first_index: int = 0) -> None:
        self.job, self.http = job, http
        self.indexes = count(first_index)
        self.params: Json = {}  # inputs that the model cannot do without

    def control(self, output_tokens: int = 4, forced: bool = False) -> Request:
        """A minimal request, which a chat model answers in a word unless it is forced to go on."""
        index = next(self.indexes)
        return Request(
            index=index,
            kind="control",
            messages=[{"role": "user", "content": f"{prompts.prompt(self.job.seed, index, 4)} {_ASK}"}],
            input_tokens=prompts.tokens_for(CONTROL_WORDS, self.job.calibration),
            output_tokens=output_tokens,
            params=self.params,
            # Triton gives no finish reason, so a model that chose to say nothing would look broken.
            forced=forced or self.job.dialect.api == "triton",
        )

    async def send(self, request: Request, timeout: float | None = None) -> Solo:
        job = self.job
        if timeout:
            job = replace(job, timeouts=replace(job.timeouts, total=timeout, defaults=frozenset()))
        if request.kind == "control":
            job = replace(job, calibration=replace(job.calibration, honours_length=False), check_content=False)
        request = encode(replace(request, hang_up_tokens=None, hang_up_s=None), job.dialect)
        exchange = Exchange(Sender(job, self.http, lambda event: None), request)
        record = await exchange.run()
        record.in_flight, record.prompt_tokens_in_flight = 1, request.input_tokens
        return Solo(request, record, exchange.reader.answer.reasoned, exchange.retry_after)

    def patience(self) -> float:
        """How long a probe waits before it calls the server hung."""
        timeouts, idle = self.job.timeouts, self.job.calibration
        return max(min(timeouts.stall, timeouts.first_token, timeouts.total), 10 * idle.idle_ttft_s + 1)
