"""A server that runs elsewhere passes from one cell to the next. No cell may be judged on what another left."""

from msgspec.structs import replace

from loadgen.errors import StopReason
from loadgen.report.words import activity
from loadgen.runner.command import Experiment
from loadgen.runner.session import Session
from loadgen.runner.workloads import asked_workload
from loadgen.server.agree import agree, quest_for
from loadgen.server.contact import Contact, IfBroken
from loadgen.settings.options import Settings


def after_switching(experiment: Experiment) -> Experiment:
    """`--restart-cmd` brings up this cell's configuration. That is its start, and counts as no restart."""

    async def perform(session: Session) -> StopReason:
        session.progress.doing(activity.RESTARTING)
        await session.supervisor.control.restart()
        await _await_server(session, _patient(session), IfBroken.FAIL)
        return await experiment.perform(session)

    return Experiment(experiment.settings, perform)


def after_mending(experiment: Experiment) -> Experiment:
    """The last cell broke the server. If it stays broken, this cell has shown nothing."""

    async def perform(session: Session) -> StopReason:
        settings = session.settings if session.supervisor.may_restart else _patient(session)
        await _await_server(session, settings, IfBroken.RECOVER)
        return await experiment.perform(session)

    return Experiment(experiment.settings, perform)


def _patient(session: Session) -> Settings:
    """To wait for the server, with no further restart."""
    settings = session.settings
    wait_s = session.supervisor.control.recovery_timeout if settings.wait_ready is None else settings.wait_ready
    return settings.but(wait_ready=wait_s, restart_cmd=None)


async def _await_server(session: Session, settings: Settings, if_broken: IfBroken) -> None:
    contact = Contact(settings, session.supervisor, session.recorder, session.progress, if_broken)
    workload = asked_workload(settings)
    quest = quest_for(settings, workload)
    found = await contact.discover(session.job, quest)
    endpoint, _ = agree(settings, quest, found, workload)
    await contact.control(replace(session.job, endpoint=endpoint), found, quest)
