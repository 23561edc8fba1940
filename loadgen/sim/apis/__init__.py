"""The APIs that the simulator speaks. Each is one file, and one entry here."""

from loadgen.sim.apis.base import Api
from loadgen.sim.apis.embeddings import Embeddings, Rerank
from loadgen.sim.apis.llamacpp import LlamaCpp
from loadgen.sim.apis.messages import Messages
from loadgen.sim.apis.ollama import Ollama
from loadgen.sim.apis.openai import OpenAi
from loadgen.sim.apis.responses import Responses
from loadgen.sim.apis.triton import Triton

APIS: tuple[Api, ...] = (OpenAi(), Triton(), Responses(), Messages(), Embeddings(), Rerank(), Ollama(), LlamaCpp())
