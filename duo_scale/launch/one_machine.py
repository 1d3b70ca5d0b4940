"""Joining workers that share a machine, with no socket open beyond loopback."""

import os
import socket

import torch

from duo_scale.runtime.processes import available_cores
from duo_scale.runtime.world import join_process_group


def join_on_loopback(store: torch.distributed.Store, rank: int, workers: int, device_type: str) -> None:
    """`store` is a file or memory: torch's usual rendezvous, over TCP, listens on every interface."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    join_process_group(device_type, store=store, rank=rank, world_size=workers)


def threads_each(workers: int) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return int(chosen) if chosen.isdecimal() and int(chosen) else max(1, available_cores() // workers)
