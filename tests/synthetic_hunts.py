"""Hunts' journals, made without a server."""

from pathlib import Path

from loadgen.model import events
from loadgen.model.failure import Failure
from loadgen.model.hunt import HuntFinding, KnownFinding, StoredFinding, Unconfirmed
from loadgen.model.signature import FailureSignature
from loadgen.model.spec import Plan
from loadgen.store.folder import write_json
from loadgen.store.journal import Journal
from tests.journals import new_state

SURVEY = events.Surveyed(features=["stop", "cancel", "seed"], unsupported={"images": "no vision"}, skipped=["tools"])
EPISODES = events.Hunted(
    t=30,
    episodes=4,
    outcomes={"ok": 90, "cancelled": 5, "throttled": 3, "server_error": 2},
    pairs=[("cancel", "stop"), ("cancel", "seed"), ("images", "stop")],
    investigating_s=6,
)
COMPLETED = events.End(t=60, stop_reason="completed")


def _stored_finding(finished=True):
    return StoredFinding(signature=FailureSignature(family="error"), plan=Plan(()), finished=finished)


def _sighting(number, folder, fields):
    usual = {
        "id": number,
        "title": f"Bug {number}",
        "outcome": "server_error",
        "check": None,
        "message": f"error {number}",
        "features": ["cancel", "stop"],
        "requests": 2,
        "folder": f"{folder}/{number:03}",
        "lasting": False,
        "found_s": 10.0,
    }
    fields = usual | fields
    return fields, Failure(outcome=fields["outcome"], message=fields["message"])


def found(number=1, finished=True, **fields):
    usual = {"attempts": 5, "reproduced": 4, "needs": "needs 2 requests", "minimal": finished, "script": finished}
    fields, failure = _sighting(number, "findings", usual | fields)
    return events.Found(finding=HuntFinding(**fields), failure=failure, stored_finding=_stored_finding(finished))


def suspected(number=1, **fields):
    fields, failure = _sighting(number, "unconfirmed", {"why": "not_repeated", "title": f"Stray {number}"} | fields)
    return events.Suspected(unconfirmed=Unconfirmed(**fields), failure=failure, stored_finding=_stored_finding())


def rechecked(number, status):
    known = KnownFinding(id=number, title=f"Old {number}", status=status, folder=f"last/findings/{number:03}")
    return events.KnownRetested(known=known, stored_finding=_stored_finding())


def hunt_state(*happenings, duration=60):
    state = new_state("hunt", duration=duration)
    for event in happenings:
        state.add_event(event)
    return state


def stored_hunt(name, *happenings, duration=60):
    state = hunt_state(*happenings, duration=duration)
    state.folder = Path(name)
    state.folder.mkdir()
    write_json(state.folder / "run.json", state.run)
    journal = Journal(state.folder)
    for event in happenings:
        journal.event(event)
    journal.close()
    return state
