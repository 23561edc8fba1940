"""The simulated engine: a word is a token, and everything slows as the batch grows."""

import asyncio
import json
import os
import random
import resource
import sys
from collections import OrderedDict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from loadgen.sim.faults import Fault

_BLOCK = 32  # tokens; the prefix cache holds whole blocks
_CACHE_BLOCKS = 4096
_STORY = "one day my old friend came home and told us how he had seen far more than we ever did"
_VOCABULARY = _STORY.split()
_MIN_SLEEP_S = 0.004


@dataclass
class Config:
    faults: list[Fault] = field(default_factory=list)
    window: int = 8192
    ttft_ms: float = 20
    prefill_ms: float = 10
    tpot_ms: float = 2
    batch: int = 32
    api_key: str | None = None
    log: Path | None = None


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class Cut(Exception):
    """End the answer early: cleanly, or by dropping the connection."""

    def __init__(self, cleanly: bool) -> None:
        self.cleanly = cleanly


@dataclass(eq=False)
class Job:
    words: list[str]
    tokens: int  # the words and the template
    max_tokens: int
    fields: dict[str, Any]
    turns: int = 1
    cached: int = 0
    made: int = 0
    effect: str = ""
    error: Refusal | None = None
    script: list[str] = field(default_factory=list)  # words that the answer must begin with


class Engine:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.active: list[Job] = []
        self.prompt_tokens = self.served = self.prefix_hits = self.evictions = self.hang_ups = 0
        self._cache = OrderedDict[int, bool]()  # block -> whether it ends a prefix that was reused
        self._first_s: float | None = None
        self._dead: Refusal | None = None
        self._hung = False
        self._decay: tuple[float, float] | None = None
        self._slow = 1.0
        for fault in config.faults:
            if "startup" in fault.triggers:
                self._apply(fault, Job([], 0, 0, {}), "the engine does not support this configuration")

    def admit(self, job: Job) -> None:
        if job.tokens + job.max_tokens > self.config.window:
            raise Refusal(
                400,
                f"This model's maximum context length is {self.config.window} tokens. However, you requested "
                f"{job.tokens + job.max_tokens} tokens ({job.tokens} in the prompt, {job.max_tokens} to generate).",
            )
        if self._dead:
            raise self._dead
        self._first_s = self._first_s or monotonic()
        self.served += 1
        self.prompt_tokens += job.tokens
        self.active.append(job)
        self._look_up(job)
        self._slow = 1.0
        self._check(job, hang_up=False)

    def release(self, job: Job, hung_up: bool) -> None:
        if job in self.active:
            if hung_up:
                self.hang_ups += 1
                self._check(job, hang_up=True)
            self.active.remove(job)
            self.prompt_tokens -= job.tokens

    async def generate(self, job: Job) -> AsyncIterator[list[str]]:
        """Yields the tokens that have come due."""
        config, rng = self.config, random.Random(" ".join(job.words[:8]))
        if job.effect == "queue-full":
            raise Refusal(503, "Exceeds maximum queue size")
        await asyncio.sleep(
            (config.ttft_ms + config.prefill_ms * (job.tokens - job.cached) / 1000) * self._pace() / 1000
        )
        total = len(job.script) if "response_format" in job.fields and job.script else job.max_tokens
        total = min(job.max_tokens, total // 4 + 1 if job.effect == "short" else total)
        while job.made < total:
            if self._hung:
                await asyncio.Event().wait()
            if error := job.error or self._dead:
                raise error
            if job.effect in ("cut", "drop") and job.made >= total // 2:
                raise Cut(cleanly=job.effect == "cut")
            step = config.tpot_ms * self._pace() / 1000
            count = 1 if not job.made else min(total - job.made, int(_MIN_SLEEP_S / max(step, 1e-6)) + 1)
            if job.effect in ("cut", "drop"):
                count = min(count, total // 2 - job.made)
            if job.made:
                await asyncio.sleep(step * count)
            words = job.script[job.made : job.made + count]
            words += (
                ["la"] * (count - len(words))
                if job.effect == "garbage"
                else rng.choices(_VOCABULARY, k=count - len(words))
            )
            job.made += count
            yield [f" {word}" for word in words]

    def _pace(self) -> float:
        decay = (monotonic() - self._decay[0]) * self._decay[1] if self._decay else 0.0
        return (1 + (len(self.active) - 1) / self.config.batch) * (self._slow + decay)

    def _look_up(self, job: Job) -> None:
        key, keys = 0, []
        for start in range(0, len(job.words) - _BLOCK + 1, _BLOCK):
            keys.append(key := hash((key, *job.words[start : start + _BLOCK])))
        found = next((n for n, key in enumerate(keys) if key not in self._cache), len(keys))
        job.cached, self.prefix_hits = found * _BLOCK, self.prefix_hits + bool(found)
        for place, key in reversed(list(enumerate(keys))):
            self._cache[key] = self._cache.pop(key, False) or place == found - 1
        while len(self._cache) > _CACHE_BLOCKS:
            self.evictions += self._cache.popitem(last=False)[1]

    def _check(self, job: Job, hang_up: bool) -> None:
        for fault in self.config.faults:
            if ("cancel" in fault.triggers) == hang_up and "startup" not in fault.triggers:
                reasons = [self._reason(name, value, job) for name, value in fault.triggers.items()]
                if all(reasons):
                    self._apply(fault, job, str(reasons[0]))

    def _reason(self, trigger: str, value: tuple[float, ...] | str, job: Job) -> str | bool:
        """The engine's own words for why the trigger holds, or False."""
        if isinstance(value, str):
            if trigger == "param":
                return value in job.fields and f"the sampler cannot handle {value}"
            if trigger == "mixed":
                differ = len({json.dumps(other.fields.get(value)) for other in self.active}) > 1
                return differ and f"requests in one batch disagree on {value}"
            return "in-flight batching is off, so the request cannot be scheduled"
        limit, age = value[0], monotonic() - (self._first_s or 0)
        if trigger == "pair":
            pairs = [(a, b) for other in self.active if other is not job for a, b in ((job, other), (other, job))]
            for long, greedy in pairs:
                if long.tokens > limit and greedy.max_tokens > value[1]:
                    room = self.config.window - greedy.max_tokens
                    return f"Prompt length ({long.tokens}) exceeds maximum input length ({room})"
            return False
        holds, reason = {
            "in-flight": (len(self.active) > limit, f"out of memory with {len(self.active)} sequences in the batch"),
            "tokens": (self.prompt_tokens > limit, f"{self.prompt_tokens} tokens exceed max_num_tokens ({limit:.0f})"),
            "prompt": (job.tokens > limit, f"the attention kernel cannot take {job.tokens} tokens"),
            "work": (self.served > limit, "no free blocks are left in the pool"),
            "time": (age > limit, "the scheduler's clock overflowed"),
            "until": (age < limit, "the engine is rebalancing"),
            "chance": (random.random() < limit, "an illegal memory access was encountered"),
            "prefix-hits": (self.prefix_hits > limit, "a reused KV block has a negative reference count"),
            "evictions": (self.evictions > limit, "an evicted KV block is still referenced"),
            "cancel": (self.hang_ups >= limit, "a response was sent for a request that had been freed"),
            "turns": (job.turns > limit, "the conversation's history does not match its cache"),
        }[trigger]
        return holds and reason

    def _apply(self, fault: Fault, job: Job, reason: str) -> None:
        error = Refusal(400 if "pair" in fault.triggers else 500, reason)
        match fault.effect:
            case "exit":
                print(f"[engine] FATAL: Assertion failed: {reason}", file=sys.stderr, flush=True)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.abort()
            case "error":
                job.error = error
            case "batch-error":
                for other in self.active:
                    other.error = error
            case "dead":
                print(f"[engine] ERROR: the engine loop panicked: {reason}", file=sys.stderr, flush=True)
                self._dead = Refusal(500, f"The engine is dead: {reason}")
            case "hang":
                self._hung = True
            case "slow":
                self._slow = fault.amount
            case "decay":
                self._decay = self._decay or (monotonic(), fault.amount)
            case "leak":
                job.script = next((other.words[:12] for other in self.active if other is not job), job.script)
            case effect:
                job.effect = effect
