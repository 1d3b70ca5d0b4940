"""What a cluster's autoscaler reveals. Import this only once Ray is connected.

Ray does not publish how far a cluster may grow, so that shows only in the answer to a request. Its two
autoscalers report in different places: `ray up` and KubeRay use version 2 by default.
"""

import json
from collections.abc import Sequence
from typing import Any

import ray
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.experimental.internal_kv import internal_kv_get_gcs_client

_TIMEOUT_SECONDS = 30
# On a fixed cluster version 1 of the autoscaler only watches, and makes up a type for each node.
_MADE_UP_TYPE = "node_"


def _cluster_status() -> Any:
    return GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status(_TIMEOUT_SECONDS))


def _v1_report() -> dict[str, Any]:
    """Returns the latest report of version 1 of the autoscaler, which is empty if there is none."""
    status = internal_kv_get_gcs_client().internal_kv_get(
        DEBUG_AUTOSCALING_STATUS.encode(), None, _TIMEOUT_SECONDS
    )
    return json.loads(status or "{}").get("autoscaler_report") or {}


def may_grow() -> bool:
    """Says whether the cluster can autoscale: only a launcher or an operator gives its nodes types."""
    if any(node.ray_node_type_name for node in _cluster_status().cluster_resource_state.node_states):
        return True
    types = _v1_report().get("active_nodes", ())
    return any(not (name.startswith(_MADE_UP_TYPE) and len(name) > 50) for name in types)


def is_declining(groups: Sequence[Any]) -> bool:
    """Says whether the autoscaler will start no node for these groups. A sold-out cloud is no refusal."""
    if is_autoscaler_v2():
        state = _cluster_status().autoscaling_state
        declined = " ".join(request.details for request in state.infeasible_gang_resource_requests)
        is_trying = (
            state.pending_instance_requests or state.pending_instances or state.failed_instance_requests
        )
        return not is_trying and all(group.id.hex() in declined for group in groups)
    if not (report := _v1_report()):
        return False
    launches = report["node_availability_summary"]["node_availabilities"].values()
    is_trying = report["pending_nodes"] or report["pending_launches"] or report["failed_nodes"]
    return not is_trying and all(launch["is_available"] for launch in launches)


def draining_nodes() -> set[str]:
    """Returns the ids of the nodes that are about to be taken away."""
    return set(ray._private.state.state.get_draining_nodes())
