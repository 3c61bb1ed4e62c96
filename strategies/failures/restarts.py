"""Lets the ranks find each other again after torchrun has restarted them."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from lightning.pytorch.plugins.environments import ClusterEnvironment
from torch.distributed import DistStoreError, PrefixStore, Store, TCPStore

_USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


@contextmanager
def fresh_store(cluster: ClusterEnvironment, timeout: timedelta | None) -> Iterator[None]:
    """Under torchrun, point the process group that the block makes at a new store on rank 0.

    torchrun keeps one store over all attempts, so a restarted rank would read the address of a dead peer.
    """
    if dist.is_initialized() or os.environ.get(_USE_AGENT_STORE) != "True":
        yield
        return
    timeout = timeout or dist.default_pg_timeout
    address, server = cluster.main_address, None
    old = PrefixStore("lightning_rec", TCPStore(address, cluster.main_port, timeout=timeout))
    if cluster.global_rank() == 0:
        server = TCPStore(address, 0, None, True, timeout, wait_for_workers=False, multi_tenant=True)
        port = server.port
        _announce(server, old, cluster.world_size() - 1, timeout)
    else:
        # Nodes count restarts differently, so only a ticket of its own tells a rank that an answer is new.
        port = int(old.get(f"port for ticket {old.add('tickets', 1)}"))
        TCPStore(address, port, timeout=timeout).add("told", 1)
    os.environ.update({"MASTER_PORT": str(port), _USE_AGENT_STORE: "False"})
    # After the block, the process group keeps the store's server alive.
    yield


def _announce(server: TCPStore, old: Store, others: int, timeout: timedelta) -> None:
    answered, deadline = 0, time.monotonic() + timeout.total_seconds()
    while (told := server.add("told", 0)) < others:
        if time.monotonic() > deadline:
            raise DistStoreError(f"Only {told + 1} of {others + 1} ranks started within {timeout}.")
        while answered < old.add("tickets", 0):
            answered += 1
            old.set(f"port for ticket {answered}", str(server.port))
        time.sleep(0.02)
