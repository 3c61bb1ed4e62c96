"""The table-batched kernels as ``torch.library`` ops, on tensors and numbers alone.

``status`` is an int64 ``[3]`` on the device: a code (0 for fine, 1 for an id outside its table, 2 for
offsets that fall, or do not run from 0 to the number of ids), the feature, and the id or the bag. Forward
reads nothing out of bounds and writes one fault there. An update does nothing while the code is not 0.

The gradient ops take several lookups as lists. ``sources`` holds four numbers for each of their features,
lookup after lookup: the lookup, the table (-1 to leave the feature out), the pooling (0 sum, 1 mean, 2
none), and the feature's first column in the lookup's gradient. All tables of a call share a dtype.

On CUDA they also take the result of an earlier ``sort`` of the same lookups, which may have covered more
tables or the same ones in another order. ``first_keys`` then gives, for each table, the rows that came
before it in that sort.

``idle`` holds each table's stamps and decays in turn, and ``clocks`` the three numbers of its ``spec.Idle``.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module

import torch

_IDS = "int[] sources, Tensor[] ids, Tensor[] offsets, Tensor?[] weights"
_LOOKUPS = f"{_IDS}, Tensor[] grads"
_SORTED = "Tensor? keys=None, Tensor? values=None, Tensor? origins=None, int[]? first_keys=None"
_STEPS = "Tensor(a!)[] tables, Tensor(b!)[] states, int rule, float[] coefficients, int[] noise"
_SCHEMAS = {
    # Returns fp32: [batch, sum of the features' widths] if pooled, else [ids, width].
    "forward": "(Tensor[] tables, int[] feature_tables, bool[] means, bool pooled, Tensor ids,"
    " Tensor offsets, Tensor? weights, Tensor(a!) status) -> Tensor",
    # `states` holds each table's state tensors in turn. `coefficients` holds a rec::Coefficients for each
    # table, and `noise` its seed for this step, first row and first column. `scales` is fp32, [tables].
    "update": f"({_STEPS}, Tensor? scales, {_LOOKUPS}, Tensor status, {_SORTED},"
    " *, Tensor(c!)[]? idle=None, int[]? clocks=None) -> ()",
    # Follows the update, and steps the rows that it did not stamp.
    "sweep": f"({_STEPS}, Tensor[] idle, int[] clocks, Tensor status) -> ()",
    # Returns float64, [tables]: the squared 2-norm of each table's gradient, summed per distinct row first.
    "squared_norms": f"(Tensor[] tables, {_LOOKUPS}, {_SORTED}) -> Tensor",
}
_BACKENDS = {"CPU": "lightning_rec.tbe.host", "CUDA": "lightning_rec.cuda_ext"}
_module = cache(import_module)


def _on_first_use(backend: str, name: str) -> Callable[..., object]:
    def run(*args: object, **kwargs: object) -> object:
        return getattr(_module(backend), name)(*args, **kwargs)

    return run


_library = torch.library.Library("lightning_rec", "FRAGMENT")
for _name, _schema in _SCHEMAS.items():
    _library.define(f"tbe_{_name}{_schema}")
    for _device, _backend in _BACKENDS.items():
        _library.impl(f"tbe_{_name}", _on_first_use(_backend, _name), _device)
_library.define(f"tbe_sort(int[] rows, {_IDS}) -> (Tensor, Tensor, Tensor)")
_library.impl("tbe_sort", _on_first_use(_BACKENDS["CUDA"], "sort"), "CUDA")

forward = torch.ops.lightning_rec.tbe_forward.default
update = torch.ops.lightning_rec.tbe_update.default
sweep = torch.ops.lightning_rec.tbe_sweep.default
squared_norms = torch.ops.lightning_rec.tbe_squared_norms.default
sort = torch.ops.lightning_rec.tbe_sort.default
