"""How a hunt tells a dead engine from one that is still busy with what was hung up on."""

from types import SimpleNamespace

import anyio
import pytest

from loadgen.commands.hunt.sending import ServerGrounds
from loadgen.model.endpoint import Calibration
from loadgen.model.record import Record
from loadgen.server.probe import ProbeResult


def solo(outcome, seconds):
    return ProbeResult(None, Record(index=0, start_s=0, end_s=seconds, outcome=outcome), 0, None, None, None)


@pytest.mark.parametrize(("error_s", "state"), [(2.0, "recovered"), (0.001, "erroring")])
def test_probes_that_fail_behind_abandoned_work_do_not_show_a_dead_engine(error_s, state):
    probes = iter([*[solo("server_error", error_s)] * 6, solo("ok", 0.01)])

    async def look(job, patience_s):
        return next(probes)

    grounds = SimpleNamespace(job=SimpleNamespace(calibration=Calibration()), _supervisor=SimpleNamespace(look=look))
    assert anyio.run(ServerGrounds._after_backlog, grounds, next(probes), 10).state == state
