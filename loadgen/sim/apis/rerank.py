"""Reranking, as vLLM and llama.cpp serve it. It stands for every route that loadgen has no protocol for."""

import json

from loadgen.sim.apis.base import MODEL, Api, Call, Event, Json, check_model
from loadgen.sim.apis.pooling import PoolingCall
from loadgen.sim.apis.wishes import bounded
from loadgen.sim.config import Config
from loadgen.sim.generation import Refusal
from loadgen.sim.vectors import embed


class Rerank(Api):
    paths = ("/v1/rerank",)

    def read(self, path: str, body: bytes, config: Config) -> Call:
        fields = json.loads(body)
        check_model(fields, config)
        return _Call(fields, config.window)


class _Call(PoolingCall):
    def __init__(self, body: Json, window: int) -> None:
        documents = body["documents"]
        if not isinstance(documents, list):
            raise Refusal(400, "documents must be a list of texts")
        query = body["query"].split()
        super().__init__([query + document.split() for document in documents], body, window)
        wanted = min(body.get("top_n") or len(documents), len(documents))
        self._wanted = bounded("top_n", wanted, 1, len(documents))

    def ending(self) -> list[Event]:
        scores = [(1 + vector[0]) / 2 for vector in embed(self.generation)]
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: self._wanted]
        results = [{"index": index, "relevance_score": scores[index]} for index in best]
        return [{"model": MODEL, "results": results, "usage": self.usage()}]
