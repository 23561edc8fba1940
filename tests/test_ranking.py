"""The one ranking, which `compare` and a sweep share. Their own tests cover speed and the pick."""

import pytest

from loadgen.model.trial import CONCURRENCY
from loadgen.verdict.figures import RunFigures
from loadgen.verdict.ranking import ranks_of
from tests.synthetic_sweeps import ramp


@pytest.mark.parametrize(
    ("ramps", "tolerance", "expected"),
    [
        pytest.param([ramp(8), ramp(12), ramp(5), ramp(8)], 0, [2, 1, 4, 2], id="equal levels share a rank"),
        pytest.param([ramp(20), ramp(19)], 0.1, [1, 1], id="within the tolerance"),
        pytest.param([ramp(20), ramp(19)], 0, [1, 2], id="no tolerance"),
        pytest.param([ramp(16, 32), ramp(8, 16)], 0.1, [1, 2], id="one fails where the other passed"),
        pytest.param([ramp(20, 24), ramp(16, 32)], 0, [1, 1], id="one bracket holds the other"),
        pytest.param([ramp(12, band=(9, 13)), ramp(9)], 0, [1, 1], id="within the noise"),
        pytest.param([ramp(12), ramp(4, None)], 0.1, [1, 2], id="a range that ended early"),
        pytest.param([ramp(12, depends_on="chance"), ramp(4, depends_on="chance")], 0, [1, 1], id="both by chance"),
        pytest.param([ramp(12, band=(5, 13)), ramp(11), ramp(6)], 0, [1, 1, 3], id="beaten by any that is tied"),
    ],
)
def test_ramps_are_ranked_by_what_they_showed(ramps, tolerance, expected):
    ranks = ranks_of([RunFigures(summary, is_ramp=True, axis=CONCURRENCY) for summary in ramps], tolerance)
    assert [ranks[index] for index in range(len(ramps))] == expected
    assert list(ranks.values()) == sorted(expected)
