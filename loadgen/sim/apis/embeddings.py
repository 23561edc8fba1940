"""OpenAI's embeddings."""

import json
import struct
from base64 import b64encode
from typing import Any

from loadgen.sim.apis.base import MODEL, Api, Call, Event, Json, check_model
from loadgen.sim.apis.pooling import PoolingCall
from loadgen.sim.apis.wishes import bounded
from loadgen.sim.config import Config
from loadgen.sim.generation import Refusal
from loadgen.sim.vectors import DIMENSIONS, Vector, embed


class Embeddings(Api):
    paths = ("/v1/embeddings",)

    def read(self, path: str, body: bytes, config: Config) -> Call:
        fields = json.loads(body)
        check_model(fields, config)
        return _Call(fields, config.window)


class _Call(PoolingCall):
    def __init__(self, body: Json, window: int) -> None:
        super().__init__(_inputs(body["input"]), body, window)
        self._dimensions = bounded("dimensions", body.get("dimensions") or DIMENSIONS, 1, DIMENSIONS)
        self._encoding = body.get("encoding_format") or "float"
        if self._encoding not in ("float", "base64"):
            raise Refusal(400, "encoding_format must be float or base64")

    def ending(self) -> list[Event]:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(embed(self.generation, self._dimensions))
        ]
        return [{"object": "list", "model": MODEL, "data": data, "usage": self.usage()}]

    def _encoded(self, vector: Vector) -> Vector | str:
        if self._encoding == "float":
            return vector
        return b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _inputs(given: Any) -> list[list[str]]:
    """A text or a list of token ids, or a list of either."""
    if not isinstance(given, list) or _are_ids(given):
        given = [given]
    return [_words(one) for one in given]


def _words(one: Any) -> list[str]:
    if isinstance(one, str):
        return one.split()
    if isinstance(one, list) and _are_ids(one):
        return [f"<{token}>" for token in one]
    raise Refusal(400, "an input must be a text or a list of token ids")


def _are_ids(items: list[Any]) -> bool:
    return all(type(item) is int for item in items)
