import pytest

from tests.strategies.checkpoints.memory import fit, peak, peaks, warmed_up
from tests.support.ranks import run

TABLE_MIB = 160
BUFFER_MIB = 76
"""Less than the 80 MiB of one more copy of a shard."""


def test_each_rank_peaks_near_its_share_while_it_builds_saves_and_loads(tmp_path):
    measured = peaks(TABLE_MIB, tmp_path)
    assert measured.pop("consolidate")[1] < BUFFER_MIB
    assert measured.pop("load one-file.ckpt, column-wise")[1] < TABLE_MIB + BUFFER_MIB
    assert len(measured) == 3
    for phase, (resident, _) in measured.items():
        assert 0.9 * TABLE_MIB < resident < TABLE_MIB + BUFFER_MIB, phase


def test_a_table_larger_than_the_host_is_refused_on_every_rank_before_allocation():
    def refused():
        results, base = warmed_up(2)
        sizes = r"need [\d.]+ TiB on .* which has [\d.]+ [GT]iB.* 'table'"
        with peak(results, "refusal", base), pytest.raises(MemoryError, match=sizes):
            fit(48 * 2**20, 2, "auto")
        return results["refusal"][0]

    assert max(run(refused, time_limit=60)) < BUFFER_MIB
