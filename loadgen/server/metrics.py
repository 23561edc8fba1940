"""The server's Prometheus metrics, under names that are the same for every server."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from loadgen.net.client import Http

# metric -> common name. Values of one metric are added up over its labels, and shares are averaged.
_COMMON = {
    "vllm:num_requests_waiting": "queue_depth",
    "vllm:num_requests_running": "running",
    "vllm:kv_cache_usage_perc": "kv_cache_usage",
    "vllm:gpu_cache_usage_perc": "kv_cache_usage",
    "vllm:num_preemptions_total": "preemptions",
    "sglang:num_queue_reqs": "queue_depth",
    "sglang:num_running_reqs": "running",
    "sglang:token_usage": "kv_cache_usage",
    "sglang:num_retracted_requests_total": "preemptions",
    "tgi_queue_size": "queue_depth",
    "tgi_batch_current_size": "running",
    "llamacpp:requests_deferred": "queue_depth",
    "llamacpp:requests_processing": "running",
    "llamacpp:kv_cache_usage_ratio": "kv_cache_usage",
    "nv_inference_pending_request_count": "queue_depth",
    "nv_trt_llm_request_metrics waiting": "queue_depth",
    "nv_trt_llm_request_metrics active": "running",
    "nv_trt_llm_kv_cache_block_metrics fraction": "kv_cache_usage",
    "nv_trt_llm_kv_cache_block_metrics used": "kv_used",
    "nv_trt_llm_kv_cache_block_metrics max": "kv_max",
    "trtllm_num_requests_waiting": "queue_depth",
    "trtllm_num_requests_running": "running",
    "trtllm_kv_cache_utilization": "kv_cache_usage",
    "nv_gpu_memory_used_bytes": "gpu_memory_bytes",
    "nv_cpu_memory_used_bytes": "memory_bytes",
    "process_resident_memory_bytes": "memory_bytes",
}
_COMMON |= {name.replace(":", "_"): common for name, common in _COMMON.items()}  # as some exporters spell them
_PREFIXES = tuple({name.split()[0] for name in _COMMON})


@cache
def load_parser() -> Callable[[str], Iterable[Any]]:
    """Its import is slow. At start-up it would delay the first request, and in a trial it would split a burst."""
    from prometheus_client.parser import text_string_to_metric_families

    return text_string_to_metric_families


def parse_metrics(text: str) -> dict[str, float]:
    # vLLM's page is 50 kB, and parsing all of it would hold up the token streams.
    if not (lines := [line for line in text.splitlines() if line.startswith(_PREFIXES)][:500]):
        return {}
    values: dict[str, list[float]] = {}
    for line in lines:
        try:
            samples = [sample for family in load_parser()(line) for sample in family.samples]
        except (ValueError, IndexError):
            continue
        for sample in samples:
            label = sample.labels.get("request_type") or sample.labels.get("kv_cache_block_type")
            name = _COMMON.get(f"{sample.name} {label}") or _COMMON.get(sample.name)
            if name and math.isfinite(sample.value):
                values.setdefault(name, []).append(sample.value)
    found = {name: sum(v) / len(v) if name == "kv_cache_usage" else sum(v) for name, v in values.items()}
    used, most = found.pop("kv_used", None), found.pop("kv_max", None)
    if used is not None and most:
        found.setdefault("kv_cache_usage", used / most)
    return found


class Scraper:
    """A failed scrape gives nothing, and never an error."""

    def __init__(self, http: Http, path: str, insist: bool) -> None:
        self._http, self._path, self._insist = http, path, insist
        self.absent = False

    async def scrape(self) -> dict[str, float]:
        if self.absent:
            return {}
        page = await self._http.try_fetch(self._path)
        self._http.close_idle()
        if page.status == 200 and page.body.startswith((b"[", b"{")) and self._path == "/metrics":
            self._path = "/prometheus/metrics"  # trtllm-serve's own page is JSON, and reading it empties it
            return await self.scrape()
        found = parse_metrics(page.body.decode(errors="replace")) if page.status == 200 else {}
        self.absent = not (found or self._insist) and 200 <= page.status < 500
        self._insist |= bool(found)
        return found
