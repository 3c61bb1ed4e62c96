import random

import numpy as np
import pyarrow as pa
import pytest

from lightning_rec.data.hashing import DistinctCount, canonical, hash_cells, murmur64


def reference(data):
    """MurmurHash64A, a string at a time, in Python's integers."""
    m, mask = 0xC6A4A7935BD1E995, 2**64 - 1
    h = len(data) * m & mask
    whole = len(data) // 8 * 8
    for start in range(0, whole, 8):
        k = int.from_bytes(data[start : start + 8], "little") * m & mask
        h = (h ^ ((k ^ k >> 47) * m & mask)) * m & mask
    if data[whole:]:
        h = (h ^ int.from_bytes(data[whole:], "little")) * m & mask
    h = (h ^ h >> 47) * m & mask
    return h ^ h >> 47


def test_hashes_never_change():
    # From libstdc++'s implementation of the same hash.
    pinned = {
        "": 0,
        "7": 2416002800,
        "Action": 1456027349,
        "68fd1e64": 2765069983,
        "United-States": 467455760,
        "Amélie (2001) 天使爱美丽": 2902910940,
    }
    assert dict(zip(pinned, hash_cells(pa.array(list(pinned))).tolist(), strict=True)) == pinned


def test_hash_is_murmur64a_at_every_length_and_offset():
    draw = random.Random(0)
    cells = ["".join(draw.choices("ab0 é漢\0", k=length)) for length in [*range(40), 1000]]
    assert murmur64(pa.array(cells)[3:]).tolist() == [reference(cell.encode()) for cell in cells[3:]]


@pytest.mark.parametrize(
    ("plain", "spellings"),
    [
        ("7", ["007", "7.0", "+7", " 7\u00a0", "7.", "7e+00", "\uff17"]),
        ("0", ["-0", "0.0", "000"]),
        ("12620", ["1.262E+04"]),
        ("1" * 40, ["0" + "1" * 40]),
        ("true", ["TRUE", "True"]),
        ("", [None, " ", "NaN"]),
        ("\u00e9", ["e\u0301"]),
    ],
)
def test_spellings_of_one_value_are_one_id(plain, spellings):
    assert canonical(pa.array(spellings, pa.string())).to_pylist() == [plain] * len(spellings)
    for spelling in spellings:  # among many cells, most are ruled out before the pattern is tried
        assert canonical(pa.array(["a1"] * 300 + [spelling, ""])[1:]).to_pylist()[-3:] == ["a1", plain, ""]


def test_other_text_is_kept_as_it_is():
    cells = ["12e45678", "1e5", "1.10", "1.5e-03", "00a1", "Paris", "PARIS", "NA", "a  b"]
    assert canonical(pa.array(cells)).to_pylist() == cells


@pytest.mark.parametrize(("count", "tolerance"), [(1, 0), (4000, 0), (300_000, 0.05)])
def test_distinct_values_are_counted_across_chunks(count, tolerance):
    hashes = hash_cells(pa.array([f"id{n}" for n in range(count)]))
    counter = DistinctCount()
    for chunk in [*np.array_split(hashes, 7), hashes[::2]]:
        counter.add(chunk)
    assert counter.estimate() == pytest.approx(count, rel=tolerance)
