"""Whoever writes down what a hunt does."""

from collections.abc import Collection
from typing import Protocol

from loadgen.model.hunt import Status
from loadgen.model.recipe import Plan, Symptom
from loadgen.search.hunt.episodes import Pair
from loadgen.search.hunt.investigation import Case
from loadgen.search.hunt.ledger import Bug
from loadgen.search.hunt.oracle import Proof
from loadgen.search.hunt.survey import Menu


class Keeper(Protocol):
    def on_surveying(self) -> None: ...
    def on_survey(self, menu: Menu) -> None: ...
    def on_episode(self, plan: Plan) -> None: ...
    def on_sent(self, new_pairs: list[Pair], steered: Collection[str]) -> None: ...
    def on_investigating(self, symptom: Symptom) -> None: ...
    def on_investigated(self, seconds: float) -> None: ...
    def on_habit(self, check: str) -> None: ...

    def on_unexplained(self, check: str) -> None:
        """An answer failed the check, and neither load nor the model was shown to be the cause."""

    def suspect(self, bug: Bug, proof: Proof, why: str) -> None: ...
    def withdraw(self, bug: Bug) -> None: ...
    def rechecked(self, bug: Bug, status: Status) -> None: ...

    def recurred(self, bug: Bug) -> None:
        """Its count has gone up, and its trail may have changed."""

    def found(self, bug: Bug, case: Case) -> None:
        """Write it down with its script. It may be called again, with a better case."""

    async def run_script(self, bug: Bug) -> bool:
        """Whether the script reproduced it."""
