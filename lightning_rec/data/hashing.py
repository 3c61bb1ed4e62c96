"""Turns cells into ids. Trained models depend on every bit of this, so it must never change."""

import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Hashes = NDArray[np.unsignedinteger]

_M = np.uint64(0xC6A4A7935BD1E995)
_R = np.uint64(47)

_RESPELLED = r"^(?:\+\d+|-?0\d+|-0|[+-]?\d+\.0*|-?\d(?:\.\d+)?[eE][+-]\d\d?|(?i:true|false|nan))$"  # see canonical()
_FIRST_LETTERS = np.isin(np.arange(256), list(b"0tTfFnN"))


def canonical(cells: pa.Array) -> pa.Array:
    """One spelling for each value, whichever program saved it.

    Spaces around it go and Unicode is normalized. A whole number is written plainly (007 and 7.0 are 7),
    a truth value in lower case, and a null or NaN as the empty string.
    """
    cells = pc.utf8_trim_whitespace(cells.fill_null(""))
    if pc.string_is_ascii(cells).false_count:
        cells = pa.array([unicodedata.normalize("NFKC", cell) for cell in cells.to_pylist()], pa.string())
    odd = _to_respell(cells)
    if not odd.true_count:
        return cells
    return pc.replace_with_mask(cells, odd, pa.array(map(_respell, cells.filter(odd).to_pylist()), pa.string()))


def _to_respell(cells: pa.Array) -> pa.Array:
    _, offset_buffer, data = cells.buffers()
    text = np.frombuffer(data or b"", np.uint8)
    if len(cells) < 256 or not len(text) or any((text == mark).any() for mark in b"+-."):
        return pc.match_substring_regex(cells, _RESPELLED)
    # The pattern is the dearest step of hashing. Without those marks, only a few first letters can match it.
    starts = np.frombuffer(offset_buffer, np.int32, len(cells), 4 * cells.offset)
    odd = _FIRST_LETTERS[text.take(starts, mode="clip")]
    odd[odd] = np.asarray(pc.match_substring_regex(cells.filter(odd), _RESPELLED))
    return pa.array(odd)


def _respell(cell: str) -> str:
    if cell.isalpha():
        return "" if cell.lower() == "nan" else cell.lower()
    number = Decimal(cell)
    if number != number.to_integral_value():
        return cell
    return f"{number.to_integral_value():f}" if number else "0"


def murmur64(cells: pa.Array) -> NDArray[np.uint64]:
    """MurmurHash64A of each string's UTF-8, with seed 0. DuckDB's hash() may change, and its MD5 is slow."""
    _, offset_buffer, data = cells.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(cells) + 1, 4 * cells.offset).astype(np.int64)
    padded = (data.to_pybytes() if data else b"") + bytes(8)
    # The eight bytes that start at each byte of the text.
    words: NDArray[np.uint64] = np.ndarray(len(padded) - 7, "<u8", padded, strides=1)
    starts, lengths = offsets[:-1].copy(), np.diff(offsets)
    hashes: NDArray[np.uint64] = lengths.astype(np.uint64) * _M

    rows = np.flatnonzero(lengths >= 8)
    while len(rows):
        word = words[starts[rows]] * _M
        hashes[rows] = (hashes[rows] ^ ((word ^ (word >> _R)) * _M)) * _M
        starts[rows] += 8
        lengths[rows] -= 8
        rows = rows[lengths[rows] >= 8]

    tails = words[starts] & ((np.uint64(1) << (8 * lengths).astype(np.uint64)) - np.uint64(1))
    hashes = np.where(lengths > 0, (hashes ^ tails) * _M, hashes)
    hashes = (hashes ^ (hashes >> _R)) * _M
    return hashes ^ (hashes >> _R)


def hash_type(wide: bool) -> type[np.unsignedinteger]:
    return np.uint64 if wide else np.uint32


def hash_cells(cells: pa.Array, wide: bool = False) -> Hashes:
    """Of each canonical cell. A raw id is all 64 bits, and any other the low 32, modulo the rows of its table."""
    return murmur64(cells).astype(hash_type(wide), copy=False)


class DistinctCount:
    """Counts distinct hashes in fixed memory, from the smallest ones: exactly up to 4,096, then to 2%."""

    KEPT = 4096

    def __init__(self) -> None:
        self._smallest: NDArray[np.uint32] = np.empty(0, np.uint32)

    def add(self, hashes: NDArray[np.uint32]) -> None:
        if len(self._smallest) == self.KEPT:
            hashes = hashes[hashes < self._smallest[-1]]
        # Ten times as fast as np.union1d.
        merged = np.sort(np.concatenate([self._smallest, hashes]))
        self._smallest = merged[np.diff(merged, prepend=-1) != 0][: self.KEPT]

    def estimate(self) -> int:
        if len(self._smallest) < self.KEPT:
            return int(np.count_nonzero(self._smallest))  # an empty cell hashes to 0, and is no value
        return (self.KEPT - 1) * 2**32 // int(self._smallest[-1])
