"""The cases on real servers, as `make test-real` installs and starts them."""

from benchmarks.verdicts.case import HEALTHY, Case, Real, fails
from tests.real.conftest import LARGE_CACHE, SMALL_CACHE, llama_command, triton_command


def llama(*flags: object) -> Real:
    return Real(lambda port: llama_command(port, *flags))


def triton(model: str) -> Real:
    return Real(lambda port: triton_command(port, model))


SMALL = {"input_tokens": 64, "output_tokens": 32}  # two of these fit the small cache, and three do not
RAMP = SMALL | {"max_concurrency": 4, "check_content": True}
SOAK = SMALL | {"concurrency": 4, "duration": 15, "max_decay": "100000%"}  # it shares its cores with the client
JSON = {"param": {"response_format": {"type": "json_object"}}}
TRITON = {"input_tokens": 32, "output_tokens": 16, "max_concurrency": 16}

CASES = [
    Case("real-llama", llama(*LARGE_CACHE), "ramp", RAMP, HEALTHY),
    Case("real-llama-json", llama(*LARGE_CACHE), "ramp", RAMP | JSON, HEALTHY),
    Case("real-llama-soak", llama(*LARGE_CACHE), "soak", SOAK, HEALTHY),
    Case("real-llama-cache", llama(*SMALL_CACHE), "ramp", SMALL, fails("load", 3)),
    Case("real-triton", triton("decoupled"), "ramp", TRITON, HEALTHY),
    Case("real-triton-capacity", triton("capacity8"), "ramp", TRITON, fails("load", 9)),
    Case("real-triton-queue", triton("queue_full"), "ramp", TRITON, fails("load", 4, outcome="throttled")),
]
