"""Whether two failures are the same one. A different failure never counts as a reproduction."""

from typing import NamedTuple

from loadgen.model import BROKEN, SILENT, Json, Record
from loadgen.results.signatures import signature


class Failure(NamedTuple):
    details: Json  # as in summary.json
    signatures: frozenset[str]  # of every error that counted, and of the probe's
    outcomes: frozenset[str]

    @property
    def family(self) -> str:
        outcome = self.details.get("outcome")
        if self.details.get("server_after") == "down":
            return "crash"
        if outcome in SILENT or outcome in BROKEN:
            return "hang" if outcome in SILENT else "drop"
        return str(outcome) if outcome in ("slo", "decay") else "error"

    @property
    def lasting(self) -> bool | None:
        after = self.details.get("server_after")
        return None if after is None else after != "recovered"

    def matches(self, seen: "Failure") -> bool:
        if self.lasting is None and self.family == "drop":  # never probed, so it may have been a crash
            return seen.family in ("drop", "crash")
        if self.lasting not in (None, seen.lasting) or (self.family == "crash") != (seen.family == "crash"):
            return False
        if self.family == "crash":
            pairs = ((self.details.get(key), seen.details.get(key)) for key in ("server_exit", "server_said"))
            return all(signature(str(mine)) == signature(str(theirs)) for mine, theirs in pairs if mine and theirs)
        if self.family in ("hang", "drop"):
            return bool(seen.outcomes & (SILENT if self.family == "hang" else BROKEN))
        if self.family != "error":
            return self.family == seen.family
        wanted = self.signatures if self.lasting else {signature(str(self.details.get("message")))}
        return bool(wanted & seen.signatures)


def failure_of(details: Json, signatures: list[str] | None = None, records: list[Record] | None = None) -> Failure:
    messages = [details.get("message"), details.get("probe_message"), *(record.error for record in records or ())]
    return Failure(
        details,
        frozenset([*(signatures or ()), *(signature(str(message)) for message in messages if message)]),
        frozenset([str(details.get("outcome")), *(record.outcome for record in records or ())]),
    )
