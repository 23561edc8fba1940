"""How the simulator speaks OpenAI and Triton: a request's fields in, a response's events out."""

import json
from typing import Any

from loadgen.sim.engine import Job, Refusal

Json = dict[str, Any]
MODEL = "sim"
_TEMPLATE_TOKENS = 4  # for each chat message
_CLASSIC = ("text_input", "max_tokens", "stream", "temperature", "top_p", "end_id", "bad_words", "stop_words")
_COUNTS = ("return_num_input_tokens", "return_num_output_tokens")
# model -> its inputs, as the real backends name them
TRITON_MODELS = {
    "ensemble": (*_CLASSIC, "min_tokens", "seed", "exclude_input_in_output", *_COUNTS),
    "tensorrt_llm_bls": (*_CLASSIC, "min_length", "random_seed"),  # older: it echoes, and accumulates
    "tensorrt_llm": (
        *("text_input", "streaming", "stop", "return_finish_reason"),
        *(f"sampling_param_{name}" for name in ("max_tokens", "temperature", "stop")),
        "sampling_param_exclude_input_from_output",
    ),
    "vllm_model": (
        "text_input",
        "stream",
        "sampling_parameters",
        "exclude_input_in_output",
        "return_finish_reason",
        *_COUNTS,
    ),
}
_VLLM_OPTIONS = {"max_tokens", "min_tokens", "ignore_eos", "temperature", "top_p", "top_k", "seed", "stop"}
_VLLM_OPTIONS |= {"presence_penalty", "frequency_penalty"}


def _job(text: Any, overhead: int, limit: Any, fields: Json) -> Job:
    if not isinstance(text, str) or type(limit) is not int or limit < 1:
        raise Refusal(400, "a request needs a text prompt and a positive integer max_tokens")
    words = text.split()
    return Job(words, len(words) + overhead, limit, fields)


class OpenAi:
    def __init__(self, chat: bool, body: Json) -> None:
        self._chat, self._body = chat, body
        self.stream = bool(body.get("stream"))
        if (model := body.get("model", MODEL)) != MODEL and not str(model).startswith("lora"):
            raise Refusal(404, f"The model `{model}` does not exist.")
        messages = body.get("messages") or [] if chat else []
        text = " ".join(str(message["content"]) for message in messages) if messages else body.get("prompt")
        limit = body.get("max_completion_tokens") or body.get("max_tokens", 16)
        self.job = _job(text, _TEMPLATE_TOKENS * len(messages), limit, body)
        self.job.turns = sum(message["role"] == "user" for message in messages)
        if "response_format" in body:
            self.job.script = ['{"mood":', '"calm"}']

    def _event(self, text: str | None, finish: str | None) -> Json:
        said = {} if text is None else {"content": text}
        choice = {"delta" if self.stream else "message": said} if self._chat else {"text": text or ""}
        return {"model": MODEL, "choices": [{"index": 0, **choice, "finish_reason": finish}]}

    def token(self, text: str) -> Json:
        return self._event(text, None)

    def ending(self, text: str | None) -> list[Json | str]:
        """`text` is the whole answer, where it was not streamed."""
        job = self.job
        usage = {
            "prompt_tokens": job.tokens,
            "completion_tokens": job.made,
            "prompt_tokens_details": {"cached_tokens": job.cached},
        }
        last = self._event(text, "length" if job.made == job.max_tokens else "stop")
        if not self.stream:
            return [last | {"usage": usage}]
        counted = (self._body.get("stream_options") or {}).get("include_usage")
        return [last, *([{"choices": [], "usage": usage}] if counted else []), "[DONE]"]

    @staticmethod
    def error(refusal: Refusal) -> tuple[int, Json]:
        return refusal.status, {"error": {"message": refusal.message, "code": refusal.status}}


class Triton:
    def __init__(self, model: str, stream: bool, body: Json) -> None:
        self._model, self.stream = model, stream
        fields = {key: value for key, value in body.items() if key != "parameters"} | body.get("parameters", {})
        self._inputs = {key: value for key, value in fields.items() if key in TRITON_MODELS[model]}
        options = {key.removeprefix("sampling_param_"): value for key, value in fields.items()}
        limit = self._inputs.get("max_tokens") or self._inputs.get("sampling_param_max_tokens", 16)
        for key in fields.keys() - self._inputs.keys():
            if isinstance(fields[key], dict | list) or fields[key] is None:
                raise Refusal(
                    400, f"parameter '{key}' has invalid type. It should be either 'int', 'bool', or 'string'."
                )
        if model == "vllm_model":
            options = (
                json.loads(fields["sampling_parameters"])
                if "sampling_parameters" in fields
                else {k: fields[k] for k in fields.keys() - self._inputs.keys()}
            )
            if unknown := options.keys() - _VLLM_OPTIONS:
                raise Refusal(400, f"Unexpected keyword argument '{unknown.pop()}'")
            limit = options.get("max_tokens", 16)
        self.job = _job(fields.get("text_input"), 0, limit, options)
        self.incremental = stream and bool(self._inputs.get("stream") or self._inputs.get("streaming"))
        excluded = any(value for key, value in self._inputs.items() if "exclude_input" in key)
        self._said = "" if excluded or (model == "vllm_model" and self.incremental) else fields["text_input"]

    def token(self, text: str, count: int = 1) -> Json:
        event: Json = {"model_name": self._model, "model_version": "1", "text_output": self._said + text}
        self._said = self._said + text if self._model.startswith("tensorrt_llm") else ""
        if self._inputs.get("return_num_output_tokens"):
            event |= {"num_input_tokens": self.job.tokens, "num_output_tokens": count}
        if self._inputs.get("return_finish_reason"):
            event["finish_reason"] = "length" if self.job.made == self.job.max_tokens else "None"
        return event

    def ending(self, text: str | None) -> list[Json | str]:
        return [] if text is None else [self.token(text, self.job.made)]

    @staticmethod
    def error(refusal: Refusal) -> tuple[int, Json]:
        """Triton reports an engine's fault as 400."""
        return 400 if refusal.status == 500 else refusal.status, {"error": refusal.message}


def triton_page(path: str) -> Json | list[Json] | None:
    if path in ("/v2", "/v2/health/live", "/v2/health/ready"):
        return {"name": "loadgen-sim", "version": "sim"}
    if path == "/v2/repository/index":
        return [{"name": name, "version": "1", "state": "READY"} for name in TRITON_MODELS]
    name, _, page = path.removeprefix("/v2/models/").partition("/")
    if name not in TRITON_MODELS or page not in ("", "config", "ready"):
        return None
    inputs = [{"name": key, "optional": key not in ("text_input", "max_tokens")} for key in TRITON_MODELS[name]]
    if page == "config":
        return {"name": name, "input": inputs, "model_transaction_policy": {"decoupled": True}}
    return {"name": name, "inputs": inputs}
