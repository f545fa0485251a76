import pytest

from chaos.run import run
from chaos.scenarios import SHORT
from tests.support import skip_without_engine


@pytest.mark.xdist_group("chaos")
@pytest.mark.timeout(600)
def test_the_promises_hold_through_a_few_faults(tmp_path):
    with skip_without_engine():
        result = run(SHORT, seed=1, folder=tmp_path / "short")
    assert not {kind: cases[:5] for kind, cases in result.violations.items() if cases}
    assert result.figures["faults"] == len(SHORT.shuffled)
    assert result.figures["confirmed"] > 500
    assert result.figures["withdrawn"] > 0
    assert result.figures["postponed"] > 0
