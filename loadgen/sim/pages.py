"""Every route that generates nothing."""

from loadgen.sim.apis import APIS
from loadgen.sim.asgi import Response
from loadgen.sim.config import Config
from loadgen.sim.state import State

HEALTH_PATH = "/health"
_KV_CACHE_WINDOWS = 16  # the gauge reads full at this many whole windows, so that ordinary loads move it


async def send_page(path: str, response: Response, config: Config, state: State) -> None:
    if path == "/metrics":
        await response.send_text(_metrics(state, config))
        return
    if path == HEALTH_PATH:
        # Like real servers, it calls itself healthy whatever has become of its engine.
        await response.send_json(200, {"status": "ok"})
        return
    for api in APIS:
        page = api.page(path, config)
        if page is not None:
            await response.send_json(200, page)
            return
    await response.send_json(404, {"error": "Not Found"})


def _metrics(state: State, config: Config) -> str:
    running = config.running(len(state.active))
    cache_usage = min(1.0, state.prompt_tokens / (_KV_CACHE_WINDOWS * state.window))
    return (
        f"vllm:num_requests_running {running}\n"
        f"vllm:num_requests_waiting {len(state.active) - running}\n"
        f"vllm:kv_cache_usage_perc {cache_usage}\n"
    )
