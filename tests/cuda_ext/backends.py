"""Two ways to run the CUDA kernels on a test's CPU tensors: emulated, or copied to a GPU and back."""

import ctypes
import dataclasses
import os
import re
import struct
import subprocess
from pathlib import Path

import torch

from lightning_rec import cuda_ext
from lightning_rec.cuda_ext.runtime import compiler, driver
from lightning_rec.tbe.backends.early_sort import EarlySort
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.spec import Layout

SHIM = Path(__file__).parents[1] / "support" / "shim.h"
FAILURES = (None, "a barrier or shuffle that not all threads reach", "a misaligned access", "a wrong size or lane")


class Emulator:
    """Stands in for the driver alone: sources, macros, descriptors and grids are the ones that a GPU gets."""

    def __init__(self, folder, sources=compiler.SOURCES):
        self.folder, self.sources, self.libraries = folder, sources, {}

    def library(self, program):
        if program not in self.libraries:
            source = self.sources / program.source
            kernels = re.findall(r"__launch_bounds__\(.*?\) (\w+)\(", source.read_text())
            unit = f'#include "{SHIM}"\n#include "{source}"\n'
            unit += "".join(f"SHIM_EXPORT({kernel})\n" for kernel in kernels)
            path = self.folder / f"{len(self.libraries)}.so"
            flags = ["-shared", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique", "-pipe", *program.flags()]
            command = [os.environ.get("CXX", "c++"), *flags, "-o", path, "-xc++", "-"]
            subprocess.run(command, input=unit.encode(), check=True)
            self.libraries[program] = ctypes.CDLL(path)
        return self.libraries[program]

    def launch(self, device, program, grids, *fields):
        argument = struct.pack(f"{len(fields)}q", *fields)
        for name, grid in grids.items():
            assert 0 < grid[0] < 2**31
            assert 0 < grid[1] < 2**16
            failure = getattr(self.library(program), f"launch_{name}")(*grid, argument, len(argument))
            assert not failure, f"{name} has {FAILURES[failure]}"

    def kernel(self, monkeypatch):
        monkeypatch.setattr(driver, "launch", self.launch)
        kernel = NativeKernel(torch.device("cpu"))
        kernel.launcher, kernel.early_sort = cuda_ext, EarlySort(kernel.device, cuda_ext)
        return kernel


class OnGpu:
    """A NativeKernel on the GPU, behind the CPU's interface. Copies are as misaligned as the originals."""

    def __init__(self):
        self.kernel = NativeKernel(torch.device("cuda", 0))
        self.faults = self.kernel.faults
        self.twins, self.tensors = {}, {}

    def forward(self, lookup, training=False):
        output = self.kernel.forward(self._lookup(lookup), training)
        self.faults.wait()
        return output.cpu()

    def update(self, updates):
        self._step(self.kernel.update, updates)

    def sweep(self, updates):
        self._step(self.kernel.sweep, updates)

    def _step(self, function, updates):
        def twin_of(step):
            idle = step.idle and dataclasses.replace(step.idle, stamps=self._tensor(step.idle.stamps))
            return dataclasses.replace(step, state=tuple(map(self._tensor, step.state)), idle=idle)

        function([(self._gradient(gradient), twin_of(step)) for gradient, step in updates])
        for original, _, twin in self.tensors.values():
            if not torch.equal(original, twin.cpu()):
                original.copy_(twin)

    def squared_norms(self, gradients):
        return self.kernel.squared_norms([self._gradient(gradient) for gradient in gradients]).cpu()

    def _tensor(self, tensor):
        if tensor is None:
            return None
        if id(tensor) not in self.tensors or self.tensors[id(tensor)][1] != tensor._version:
            skip = tensor.storage_offset()
            twin = torch.empty(skip + tensor.numel(), dtype=tensor.dtype, device="cuda")[skip:].view(tensor.shape)
            self.tensors[id(tensor)] = tensor, tensor._version, twin.copy_(tensor)
        return self.tensors[id(tensor)][2]

    def _table(self, table):
        twin = self.twins.setdefault(table, dataclasses.replace(table))
        twin.weight = self._tensor(table.weight)
        return twin

    def _lookup(self, lookup):
        twin = self.twins.setdefault(lookup, dataclasses.replace(lookup))
        features = [feature._replace(table=self._table(feature.table)) for feature in lookup.layout.features]
        twin.layout = Layout(features, lookup.layout.pooled)
        for name in ("ids", "offsets", "weights", "grad", "count"):
            setattr(twin, name, self._tensor(getattr(lookup, name)))
        return twin

    def _gradient(self, gradient):
        lookups = [self._lookup(lookup) for lookup in gradient.lookups]
        table, scale = self._table(gradient.table), self._tensor(gradient.scale)
        return dataclasses.replace(gradient, table=table, lookups=lookups, scale=scale)
