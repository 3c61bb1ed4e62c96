import pytest

from lightning_rec.data.files.listing import Listing


@pytest.mark.parametrize("pattern", ["_out", "_out/*", "_out/**", "_out/**/*.csv", "_o*/*/*.csv"])
def test_the_unfinished_parts_of_a_job_are_left_out(tmp_path, pattern):
    for name in ("day=1/part.csv", "day=1/_SUCCESS", "_temporary/part.csv", "_temporary/0/part.csv"):
        (file := tmp_path / "_out" / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    assert Listing.of(tmp_path / pattern).files == (tmp_path / "_out/day=1/part.csv",)
