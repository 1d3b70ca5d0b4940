"""Looking at every node of a Ray cluster, as a worker there would find it."""

import os
import uuid
from dataclasses import dataclass
from typing import Any

from duo_scale.backends.ray.driver import Driver, Session
from duo_scale.errors import DuoScaleError
from duo_scale.storage.store import Store, open_store

_TIMEOUT_SECONDS = 90


@dataclass(frozen=True)
class Node:
    """What was found on one node, or why it could not be inspected."""

    name: str
    resources: dict[str, float]
    torch: str = ""
    has_cuda: bool = False
    failure: str = ""


def inspect_nodes(address: str, root: Store | None) -> list[Node]:
    """Inspects every node, and checks that each can read an object that this machine writes to the root."""
    probe = f".{uuid.uuid4().hex}.probe"
    if root:
        root.write(probe, b"probe")
    try:
        return Driver(address).ask("inspection.run_inspections", root.url if root else None, probe)
    finally:
        if root:
            root.delete(probe)


def _inspect_this_node(root: str | None, probe: str, session: Session) -> tuple[str, bool]:
    """Checks the GPU driver and the root, and returns torch's version and whether it is a CUDA build."""
    import torch

    from duo_scale.runtime.hardware import require_recent_driver

    session.set_variables()
    # A task that asks for no GPU is shown none.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    require_recent_driver()
    if root:
        store = open_store(root)
        store.check()
        if not store.exists(probe):
            raise DuoScaleError(f"its {root} is not the one that this machine sees")
    return str(torch.__version__), torch.version.cuda is not None


def run_inspections(root: str | None, probe: str, session: Session, *_: object) -> list[Node]:
    """Runs an inspection on every live node. A Driver calls this."""
    import ray

    inspect = ray.remote(num_cpus=0, max_retries=0)(_inspect_this_node)
    nodes = [node for node in ray.nodes() if node["Alive"]]
    answers = [
        inspect.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(root, probe, session)
        for node in nodes
    ]
    ray.wait(answers, num_returns=len(answers), timeout=_TIMEOUT_SECONDS)

    def describe(node: dict[str, Any], answer: Any) -> Node:
        name = f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"
        try:
            return Node(name, node["Resources"], *ray.get(answer, timeout=1))
        except ray.exceptions.RayError as error:
            cause = str(getattr(error, "cause", error)).strip().splitlines()[-1]
            return Node(name, node["Resources"], failure=cause)

    return list(map(describe, nodes, answers))
