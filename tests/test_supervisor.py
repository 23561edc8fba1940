"""How a hunt tells a dead engine from one that is still busy with what was hung up on."""

from types import SimpleNamespace

import anyio
import pytest

from loadgen.model.endpoint import Calibration
from loadgen.model.record import Record
from loadgen.server.probe import ProbeResult
from loadgen.server.supervisor import Supervisor


def solo(outcome, seconds):
    return ProbeResult(None, Record(index=0, start_s=0, end_s=seconds, outcome=outcome), 0, None, None, None)


@pytest.mark.parametrize(("error_s", "state"), [(2.0, "recovered"), (0.001, "erroring")])
def test_probes_that_fail_behind_abandoned_work_do_not_show_a_dead_engine(error_s, state):
    probes = iter([*[solo("server_error", error_s)] * 6, solo("ok", 0.01)])

    async def look(job, patience_s):
        return next(probes)

    job = SimpleNamespace(calibration=Calibration())
    assert anyio.run(Supervisor._after_backlog, SimpleNamespace(look=look), job, next(probes), 10).state == state
