"""Joins the small tensors of many requests, and sorts their bags by feature, in pieces.cpp.

At the size of a request, a call of torch costs more than its work. ``torch.cat``, a size for each tensor and FBGEMM's
``reorder_batched_ad_*`` ops with their checks give the same result, in several times as long.
"""

import ctypes
from array import array
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rec.inference.runtime import checks


class Extents(NamedTuple):
    """The sizes of pieces that lie end to end."""

    each: list[int]
    starts: Tensor
    """Where each piece starts, and where the last ends."""

    @classmethod
    def of(cls, each: list[int]) -> "Extents":
        return cls(each, torch.frombuffer(array("q", list(accumulate(each, initial=0))), dtype=torch.int64))


@cache
def _library() -> ctypes.CDLL:
    spec = find_spec("lightning_rec.inference._pieces")
    if spec is None:
        raise ImportError("The code that merges requests is not built. Install lightning-rec again with pip.")
    # A PyDLL keeps the GIL, which reading a list needs.
    library, word = ctypes.PyDLL(spec.origin), ctypes.c_int64
    library.rec_locate.argtypes = [word, ctypes.py_object, *[word] * 4]
    library.rec_join.argtypes = [word] * 5
    library.rec_by_feature.argtypes = [word] * 13
    return library


@cache
def _dlpack_table() -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    return int(pointer(Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api"))


def join(tensors: list[Tensor], name: str) -> tuple[Tensor, Extents]:
    """``torch.cat`` onto the CPU, and the tensors' first sizes."""
    count = len(tensors)
    words = array("q", bytes(8 * (3 * count + 1)))
    addresses = words.buffer_info()[0]
    sizes, starts = addresses + 8 * count, addresses + 16 * count
    if not _library().rec_locate(_dlpack_table(), tensors, count, addresses, sizes, starts):
        return _join_any(tensors, name)
    first, rows = tensors[0], words[-1]
    tensor = torch.empty(rows, *first.shape[1:], dtype=first.dtype, device="cpu")
    _library().rec_join(count, addresses, starts, tensor.nbytes // (rows or 1), tensor.data_ptr())
    each = words[count : 2 * count].tolist()
    return tensor, Extents(each, torch.frombuffer(words, dtype=torch.int64, offset=16 * count))


def _join_any(tensors: list[Tensor], name: str) -> tuple[Tensor, Extents]:
    """For tensors that are strided, on a GPU or of several types."""
    checks.require_type(tensors, Tensor, name)
    return torch.cat(tensors).cpu().contiguous(), Extents.of([len(tensor) for tensor in tensors])


def by_feature(
    name: str, features: int, sample_starts: Tensor, id_starts: Tensor, lengths: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    """Reorder lengths, and a value for each id, from (request, feature, sample) to (feature, request, sample).

    Each request's lengths must add up to its own number of ids. Checking the total alone would let two malformed
    requests hand ids to those between them.
    """
    if lengths.dtype not in (torch.int32, torch.int64):
        wide, values = by_feature(name, features, sample_starts, id_starts, lengths.long(), values)
        return wide.to(lengths.dtype), values
    requests, bags, ids = id_starts.numel() - 1, lengths.numel(), values.numel()
    if not (
        sample_starts.shape == id_starts.shape == (requests + 1,)
        and sample_starts.dtype is id_starts.dtype is torch.int64
        and all(tensor.is_cpu and tensor.is_contiguous() for tensor in (sample_starts, id_starts, lengths, values))
    ):
        raise ValueError(f"The tensors of '{name}' must be contiguous and on the CPU, with int64 starts of one size.")
    new_lengths, new_values = lengths.new_empty(features, bags // features), values.new_empty(ids)
    scratch = array("q", bytes(8 * requests))
    if not _library().rec_by_feature(
        *(requests, features, sample_starts.data_ptr(), id_starts.data_ptr(), scratch.buffer_info()[0]),
        *(lengths.data_ptr(), new_lengths.data_ptr(), lengths.element_size(), bags),
        *(values.data_ptr(), new_values.data_ptr(), values.element_size(), ids),
    ):
        raise checks.bad_bags(name, lengths, ids)
    return new_lengths, new_values
