"""A sample that looks like a habit may instead have broken the server, whose first answers were fine."""

from functools import partial
from itertools import cycle, islice

from msgspec.structs import replace

from loadgen.checks.docket import decisive_streak
from loadgen.checks.table import CHECKS, convict
from loadgen.model.job import Job
from loadgen.server.contact import Contact
from loadgen.server.probe import Solo


async def check_unspoilt(contact: Contact, job: Job, controls: list[Solo]) -> None:
    """The first controls go again, until one is as fine as it was."""
    supervisor = contact.supervisor
    for check in CHECKS:
        was_fine = all(check.name not in control.heard.flaws for control in controls)
        if not (check.tied and was_fine and supervisor.docket.has_cleared(check.name)):
            continue
        for control in islice(cycle(controls), decisive_streak(0, len(controls))):
            again = await contact.send(job, partial(replace, control.request))
            if check.name not in again.heard.flaws:
                break
        else:
            convict(again.record, check, again.heard.flaws[check.name])
            supervisor.distrust(again.request, check.name)
            await contact.fail(job, "sample", again, "history")
