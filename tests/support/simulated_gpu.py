"""Runs a whole fit down the paths that it takes on a GPU, with the CPU in the GPU's place.

The CUDA kernels are emulated. Tensors are followed from op to op, to tell those that would be on the GPU from those
on the host, and whatever would make the host wait is noted. A graph is a list of the ops and launches of its
capture, made again on the same memory. None of this can show races, streams or speed.
"""

import traceback
from contextlib import ExitStack
from functools import partial
from weakref import WeakSet

import lightning as L
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_rec._common import devices
from lightning_rec.callbacks._capture import graphs, probe
from lightning_rec.cuda_ext import sorting
from lightning_rec.cuda_ext.runtime import driver

OWN_MODULES = (__name__, "tests.cuda_ext.backends")
READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive", "is_nonzero"}


def tensors_in(*values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _sort_pairs(keys, values, bits):
    keys, order = keys.sort(stable=True)
    return keys, values[order]


class SimulatedGpu(L.Callback):
    """Give it to the Trainer. An event completes ``lag`` batches after it is recorded."""

    def __init__(self, monkeypatch, emulator, lag=1):
        self.lag, self.batch = lag, 0
        self.waits, self.launches = [], []
        """Each as the number of the batch, and what it was."""
        self.tape, self._emulator = None, emulator
        self._memory, self._modes = WeakSet(), ExitStack()
        tolist, is_users_module = torch.Tensor.tolist, probe.is_users_module
        monkeypatch.setattr(torch.Tensor, "tolist", lambda t: (self.holds(t) and self.wait("tolist"), tolist(t))[1])
        monkeypatch.setattr(devices, "runs_ahead", lambda device: True)
        monkeypatch.setattr(devices, "mark", lambda device: _Event(self))
        monkeypatch.setattr(driver, "launch", self._launch)
        monkeypatch.setattr(graphs, "Graphs", lambda device: self)
        monkeypatch.setattr(probe, "is_users_module", lambda name: name not in OWN_MODULES and is_users_module(name))
        # Emulating it takes most of a step's time, and it has tests of its own.
        monkeypatch.setattr(sorting, "sort_pairs", _sort_pairs)

    def on_train_start(self, trainer, model):
        states = [state for optimizer in trainer.optimizers for state in optimizer.state.values()]
        self.take([*model.parameters(), *model.buffers(), trainer.strategy._batches.faults.status])
        self.take([tensor for state in states for tensor in tensors_in(dict(state)) if tensor.dim()])
        self._modes.enter_context(_Copies(self))
        self._modes.enter_context(_Ops(self))

    def on_train_batch_start(self, *_):
        self.batch += 1

    def on_train_end(self, *_):
        self._modes.close()

    on_exception = on_train_end

    def take(self, tensors):
        self._memory.update(tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)

    def release(self, tensor):
        self._memory.discard(tensor.untyped_storage())

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.layout != torch.strided or tensor.untyped_storage() in self._memory

    def wait(self, what):
        if self.tape is not None:
            raise RuntimeError("called a synchronizing CUDA operation")
        ours = [frame for frame in traceback.extract_stack() if "site-packages" not in frame.filename]
        frame = next(frame for frame in reversed(ours) if frame.filename != __file__)
        self.waits.append((self.batch, f"{what} at {frame.filename}:{frame.lineno}"))

    def waits_in(self, batches):
        return {what for batch, what in self.waits if batch in batches}

    def _launch(self, device, program, grids, *fields):
        launch = partial(self._emulator.launch, device, program, grids, *fields)
        self.launches += [(self.batch, name) for name in grids]
        launch() if self.tape is None else self.tape.append(launch)

    def capture(self, work):
        """The ops run, for the shapes of their results, and then all that they have written is taken back."""
        self.tape, self._before = [], {}
        tape, generator = self.tape, torch.get_rng_state()
        try:
            result = work()
        finally:
            self.tape = None
            with torch._C._DisableTorchDispatch():
                for storage, content in self._before.items():
                    storage.fill_(0xFF) if content is None else storage.copy_(content)
            torch.set_rng_state(generator)

        def replay():
            self.launches.append((self.batch, "graph"))
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
                for launch in tape:
                    launch()

        return replay, result

    def record(self, func, args, kwargs):
        for storage in (tensor.untyped_storage() for tensor in tensors_in(args, kwargs)):
            if storage not in self._before:
                self._before[storage] = storage.clone()
        # A number on the host is read at the capture, and no more.
        fixed = tree_map_only(torch.Tensor, lambda t: t.detach() if self.holds(t) else t.clone(), (args, kwargs))
        result = func(*args, **kwargs)
        if "empty" in func.__name__:
            # No kernel of ours fills it during a capture, and a later op may take it for indices.
            result.zero_()
        made = [t.detach() if t.untyped_storage() not in self._before else None for t in tensors_in(result)]
        self._before |= {tensor.untyped_storage(): None for tensor in made if tensor is not None}

        def again():
            for target, values in zip(made, tensors_in(func(*fixed[0], **fixed[1])), strict=True):
                if target is not None and "empty" not in func.__name__:
                    target.copy_(values)

        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.tape.append(again)
        return result


class _Event:
    def __init__(self, gpu):
        self._gpu, self._due = gpu, gpu.batch + gpu.lag

    def query(self):
        return self._gpu.batch >= self._due

    def synchronize(self):
        self._gpu.wait("an event")
        self._due = 0


class _Copies(TorchFunctionMode):
    """The GPU is ``torch.device("cpu")``, and the host is ``"cpu"``."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, kwargs = self._gpu, kwargs or {}
        result, targets = func(*args, **kwargs), [*args[1:2], kwargs.get("device")]
        if torch.compiler.is_compiling() or type(result) is not torch.Tensor:
            return result
        is_upload = func is torch.tensor or (func is torch.Tensor.to and not gpu.holds(args[0]))
        if is_upload and any(isinstance(target, torch.device) for target in targets):
            if not kwargs.get("non_blocking"):
                gpu.wait("a blocking copy")
            result = result.clone()
            gpu.take([result])
        elif kwargs.get("device", None if tensors_in(args, kwargs) else "cpu") == "cpu":
            gpu.release(result)
        return result


class _Ops(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        gpu, kwargs = self._gpu, kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        inputs, name = tensors_in(args, kwargs), func.overloadpacket.__name__
        if func.namespace == "profiler" or (inputs and not any(map(gpu.holds, inputs))):
            return func(*args, **kwargs)
        masks = name.startswith("index") and any(t.dtype is torch.bool for t in tensors_in(args[1:2]))
        unsized = name == "repeat_interleave" and inputs[-1].dim() and kwargs.get("output_size") is None
        if name in READS or masks or unsized:
            gpu.wait(name)
        result = func(*args, **kwargs) if gpu.tape is None else gpu.record(func, args, kwargs)
        if not func._schema.is_mutable:
            gpu.take(tensors_in(result))
        if not func.is_view and "empty" not in name:
            gpu.launches.append((gpu.batch, name))
        return result
