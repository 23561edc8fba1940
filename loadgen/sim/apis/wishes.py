"""Reads what a request asks of its answer, beyond a length. A field of the wrong shape raises."""

from dataclasses import replace
from typing import Any

from loadgen.sim.generation import DEFAULT_TEMPERATURE, Refusal, Tool, Wishes
from loadgen.sim.language import MOST_RIVALS, digest
from loadgen.sim.schemas import Schema

_MOST_CHOICES = 128  # as OpenAI allows
_MOST_BIAS = 100
_ANY_OBJECT = {"type": "object", "properties": {"mood": {"type": "string"}}}


def sampling_wishes(fields: dict[str, Any]) -> Wishes:
    """What every API takes."""
    _check_bias(fields.get("logit_bias") or {})
    temperature = fields.get("temperature")
    return Wishes(
        temperature=DEFAULT_TEMPERATURE if temperature is None else float(temperature),
        seed=fields.get("seed", fields.get("random_seed")),
        stops=_stops(fields.get("stop_words") or fields.get("stop")),
    )


def openai_wishes(body: dict[str, Any], words: list[str], chat: bool) -> Wishes:
    wishes = replace(
        sampling_wishes(body),
        choices=bounded("n", body.get("n"), 1, _MOST_CHOICES),
        top_logprobs=_top_logprobs(body, chat),
        schema=_schema(body),
        only_word=_only_word(body, words),
    )
    choice = body.get("tool_choice", "auto" if body.get("tools") else None)
    if choice == "auto" and chat and body["tools"] and _feels_like_calling(words) and wishes.schema is None:
        choice = "required"
    if not chat or not (choice == "required" or isinstance(choice, dict)):
        return wishes
    functions = {tool["function"]["name"]: tool["function"] for tool in body["tools"]}
    if choice == "required":
        tool = Tool(body["tools"][0]["function"]["name"], finish="tool_calls")
    else:
        tool = Tool(choice["function"]["name"], finish="stop")  # as OpenAI and vLLM end a call that was named
    return replace(wishes, tool=tool, schema=functions[tool.name].get("parameters") or {"type": "object"})


def _feels_like_calling(words: list[str]) -> bool:
    """Left to choose, the model calls a tool for one prompt in two."""
    return digest(" ".join(["tool", *words])) % 2 == 0


def _check_bias(bias: dict[str, float]) -> None:
    if not all(token.isdecimal() and abs(amount) <= _MOST_BIAS for token, amount in bias.items()):
        raise Refusal(400, f"logit_bias must map token ids to numbers from -{_MOST_BIAS} to {_MOST_BIAS}")


def _only_word(body: dict[str, Any], words: list[str]) -> str | None:
    """The one instruction that the model follows. Without an answer that ends by itself, forcing could not be seen."""
    forced = body.get("ignore_eos") or body.get("min_tokens")
    if not forced and words[-4:-1] == ["only", "the", "word"]:
        return words[-1]
    return None


def _stops(stop: object) -> tuple[str, ...]:
    listed = stop if isinstance(stop, list) else [stop]
    return tuple(text for text in listed if text and isinstance(text, str))


def bounded(name: str, value: object, least: int, most: int) -> int:
    if value is None:
        return least
    if type(value) is not int or not least <= value <= most:
        raise Refusal(400, f"{name} must be an integer from {least} to {most}")
    return value


def _top_logprobs(body: dict[str, Any], chat: bool) -> int | None:
    """Chat has a switch and a count. Completions has only the count, for which some clients send `true`."""
    asked = body.get("logprobs")
    if asked is None or asked is False:
        return None
    if chat or asked is True:
        return bounded("top_logprobs", body.get("top_logprobs"), 0, MOST_RIVALS)
    return bounded("logprobs", asked, 0, MOST_RIVALS)


def _schema(body: dict[str, Any]) -> Schema | None:
    wanted = body.get("response_format") or {}
    schema: Schema | None = body.get("guided_json") or (body.get("structured_outputs") or {}).get("json")
    if wanted.get("type") in ("json_object", "json_schema"):
        return wanted.get("json_schema", wanted).get("schema") or _ANY_OBJECT
    return schema
