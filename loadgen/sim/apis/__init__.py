"""The APIs that the simulator speaks. Each is one file, and one entry here."""

from loadgen.sim.apis.base import Api
from loadgen.sim.apis.openai import OpenAi
from loadgen.sim.apis.triton import Triton

APIS: tuple[Api, ...] = (OpenAi(), Triton())
