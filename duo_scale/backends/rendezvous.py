"""How workers find each other. Those on one machine open no socket beyond loopback."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch

from duo_scale.runtime.processes import environment
from duo_scale.runtime.world import allow_open_files, join_process_group

# Nodes of one job may take very different times to load Python from a shared disk.
JOIN_TIMEOUT = timedelta(minutes=15)
_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR


def join_on_loopback(store: torch.distributed.Store, rank: int, workers: int, device_type: str) -> None:
    """Joins the process group of workers that are all on this machine.

    `store` should be a file or memory, since torch's usual rendezvous, over TCP, listens on every interface.
    """
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    join_process_group(device_type, store=store, rank=rank, world_size=workers)


def has_torch_defaults() -> bool:
    """Says whether this process can be a worker. A notebook may have set torch up for its own ends."""
    return (
        not torch.distributed.is_initialized()
        and torch.is_grad_enabled()
        and not any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        and (torch.get_default_dtype(), torch.get_default_device().type) == (torch.float32, "cpu")
        and not (torch.cuda.is_initialized() and torch.cuda.current_device())
    )


@contextlib.contextmanager
def group_of_one(device_type: str) -> Iterator[None]:
    """Makes this process a worker for a while, and then gives it back its generators and settings."""
    hook = sys.excepthook
    gpus = [0] if device_type == "cuda" else []
    with environment(GLOO_SOCKET_IFNAME=None, NCCL_SOCKET_IFNAME=None), torch.random.fork_rng(gpus):
        join_on_loopback(torch.distributed.HashStore(), 0, 1, device_type)
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()
            sys.excepthook = hook


def join_across_nodes(
    own_address: Callable[[], str],
    share: Callable[[str | None], str],
    rank: int,
    workers: int,
    device_type: str,
) -> None:
    """Joins the process group of workers that may be on several nodes.

    The first worker takes a free port at its own address, and calls `share("HOST:PORT")`. The others get that
    from `share(None)`.
    """
    allow_open_files(workers)
    if rank == 0:
        leader = own_address()
        is_local = _is_loopback(leader)
        is_dual_stack = not is_local and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual_stack else socket.AF_INET
        server = socket.create_server(
            (leader if is_local else "", 0), family=family, dualstack_ipv6=is_dual_stack
        )
        port = server.getsockname()[1]
        store = torch.distributed.TCPStore(
            leader,
            port,
            workers,
            True,
            JOIN_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=server.detach(),
        )
        share(f"{leader}:{port}")
    else:
        leader, _, leader_port = share(None).rpartition(":")
        store = torch.distributed.TCPStore(leader, int(leader_port), workers, False, JOIN_TIMEOUT)
    if _is_loopback(leader):
        join_on_loopback(store, rank, workers, device_type)
        return
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _interface_towards(leader)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    join_process_group(device_type, store=store, rank=rank, world_size=workers)


def _is_loopback(address: str) -> bool:
    """Says whether this is a loopback IP address.

    Names do not count: on Debian a node's own name is 127.0.1.1 to itself alone.
    """
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _interface_towards(address: str) -> str | None:
    """Returns the name of the network interface that leads to this address, if one is found.

    Left alone, gloo offers its peers whatever this node's name resolves to, which may be loopback.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        # Connecting a datagram socket only chooses a route.
        probe.connect((address, 9))
        own = probe.getsockname()[0]
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == own and not _is_loopback(own):
                    return name
    return None
