"""What can be checked of the image and the cluster definitions without Docker, Kubernetes or AWS."""

import copy
import os
import re
import shlex
import tomllib
from pathlib import Path

import botocore.session
import botocore.validate
import kubernetes_validate
import pytest
import yaml

CHECKOUT = Path(__file__).parents[2]
INFRA = CHECKOUT / "infra"
PINS = dict(re.findall(r"^(\S+)==(\S+)$", (CHECKOUT / "constraints.txt").read_text(), re.MULTILINE))

AWS = yaml.safe_load((INFRA / "aws/cluster.yaml").read_text())
NODES = AWS["available_node_types"]

KUBERNETES = {each["kind"]: each for each in yaml.safe_load_all((INFRA / "kuberay/rayjob.yaml").read_text())}
JOB = KUBERNETES["RayJob"]["spec"]
CLUSTER = JOB["rayClusterSpec"]
HEAD, (WORKERS,) = CLUSTER["headGroupSpec"], CLUSTER["workerGroupSpecs"]
PODS = {"head": HEAD["template"], "worker": WORKERS["template"]}


def instructions(name):
    text = (INFRA / "Dockerfile").read_text().replace("\\\n", " ")
    return [shlex.split(rest) for rest in re.findall(rf"^{name} (.*)$", text, re.MULTILINE)]


def environment():
    return dict(word.split("=", 1) for words in instructions("ENV") for word in words)


def validate(resource):
    kubernetes_validate.validate(resource, "1.33", strict=True)


def test_the_image_copies_only_what_exists_and_is_sent_to_docker():
    lines = (CHECKOUT / ".dockerignore").read_text().splitlines()
    rules = [line for line in lines if not line.startswith("#")]
    sources = {source for copied in instructions("COPY") for source in copied[:-1]}
    assert rules[0] == "*"
    assert sources == {rule[1:] for rule in rules if rule.startswith("!")}
    assert all((CHECKOUT / source).exists() for source in sources)
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert {"pyproject.toml", "duo_scale", project["readme"]} <= sources


def test_versions_come_from_the_constraints():
    installs = [words for words in instructions("RUN") if words[:2] == ["pip", "install"]]
    assert installs and all("/src/constraints.txt" in words for words in installs)
    assert not any("==" in word for words in installs for word in words)
    assert CLUSTER["rayVersion"] == PINS["ray"]


def test_nothing_runs_as_root():
    ((user,),) = instructions("USER")
    assert int(user) > 0
    for pod in PODS.values():
        assert pod["spec"]["securityContext"]["runAsUser"] == int(user)


def test_a_stopped_job_has_time_to_save():
    assert int(environment()["RAY_JOB_STOP_WAIT_TIME_S"]) >= 600


def test_a_node_that_goes_has_time_to_save():
    pod = PODS["worker"]["spec"]
    (hook,) = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] >= 600
    watcher = re.findall(r"duo-scale-[\w-]+", " ".join(AWS["worker_start_ray_commands"]))
    assert watcher == ["duo-scale-await-spot-notice", hook]
    assert ["infra/node", "/usr/local/bin/"] in instructions("COPY")
    assert all(os.access(INFRA / "node" / name, os.X_OK) for name in watcher)


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    assert environment()["LD_LIBRARY_PATH"].split(":")[0] == "/usr/local/nvidia/lib64"


def test_aws_workers_have_efa_on_every_card():
    machine = NODES["gpu"]["node_config"]
    # Ray wants the subnet and the group in each interface, and nowhere else.
    assert not {"SubnetId", "SubnetIds", "SecurityGroupIds"} & machine.keys()
    for each in machine["NetworkInterfaces"]:
        assert each["SubnetId"] and each["Groups"] == NODES["head"]["node_config"]["SecurityGroupIds"]
    kinds = {
        (each["NetworkCardIndex"], each["DeviceIndex"]): each.get("InterfaceType")
        for each in machine["NetworkInterfaces"]
    }
    assert kinds == {(0, 0): None, (0, 1): "efa-only"} | {(card, 0): "efa-only" for card in range(1, 32)}
    assert {"--device /dev/infiniband", "--ulimit memlock=-1"} <= set(AWS["docker"]["worker_run_options"])


def test_ray_accepts_the_aws_cluster(monkeypatch):
    # Ray reads this once, on import, and later tests in this process may start it on loopback.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(copy.deepcopy(AWS))
    validate_config(config)
    # Ray's defaults would install other versions over the image's.
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []


def test_ec2_accepts_the_machines():
    request = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node in NODES.values():
        # Ray turns its list of subnets into one.
        machine = {key: value for key, value in node["node_config"].items() if key != "SubnetIds"}
        botocore.validate.validate_parameters({"MinCount": 1, "MaxCount": 1, **machine}, request)
        assert node["node_config"]["InstanceType"] in request.members["InstanceType"].enum


def test_only_the_aws_workers_are_spot():
    spot = {
        name
        for name, node in NODES.items()
        if node["node_config"].get("InstanceMarketOptions", {}).get("MarketType") == "spot"
    }
    assert spot == NODES.keys() - {AWS["head_node_type"]}


def test_aws_exposes_nothing():
    assert AWS["auth_mode"] == "token"
    # Without a group of the user's, Ray would make one that is open to SSH from anywhere.
    assert NODES["head"]["node_config"]["SecurityGroupIds"]
    assert re.findall(r"--dashboard-host=(\S+)", " ".join(AWS["head_start_ray_commands"])) == ["127.0.0.1"]
    # Without a profile, Ray would give the head all of EC2 and S3, and the workers no access to the store.
    assert all("IamInstanceProfile" in node["node_config"] for node in NODES.values())


@pytest.mark.parametrize("kind", sorted(KUBERNETES.keys() - {"RayJob"}))
def test_kubernetes_accepts_the_resource(kind):
    validate(KUBERNETES[kind])


@pytest.mark.parametrize("name", PODS)
def test_kubernetes_accepts_the_pod(name):
    pod = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(PODS[name])}
    validate(pod)
    pod["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(kubernetes_validate.ValidationError, match="volumeMount"):
        validate(pod)


def test_kubernetes_exposes_nothing():
    assert KUBERNETES.keys() == {"ServiceAccount", "NetworkPolicy", "RayJob"}
    assert CLUSTER["authOptions"] == {"mode": "token"}
    assert HEAD["serviceType"] == "ClusterIP"
    assert not {"enableIngress", "headService"} & HEAD.keys()
    assert not re.search("hostNetwork|hostPort", yaml.safe_dump(PODS))

    policy = KUBERNETES["NetworkPolicy"]["spec"]
    for pod in PODS.values():
        assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    for rule in policy["ingress"]:
        assert rule["from"] and all(peer["podSelector"]["matchLabels"] for peer in rule["from"])


def test_both_clusters_can_run_the_job():
    most = int(re.search(r"--workers (\d+)", JOB["entrypoint"])[1])
    least = int(re.search(r"min_workers=(\d+)", JOB["entrypoint"])[1])
    limits = PODS["worker"]["spec"]["containers"][0]["resources"]["limits"]
    for machines, gpus in [
        (WORKERS["maxReplicas"], int(limits["nvidia.com/gpu"])),
        (min(AWS["max_workers"], NODES["gpu"]["max_workers"]), NODES["gpu"]["resources"]["GPU"]),
    ]:
        assert machines * gpus >= most
        assert (machines - 1) * gpus >= least, "losing one machine should not stop the run"


@pytest.mark.parametrize("name", ["Dockerfile", "aws/cluster.yaml", "kuberay/rayjob.yaml"])
def test_no_secret_is_written(name):
    names = r"AWS_ACCESS_KEY|AWS_SECRET|AWS_SESSION|RAY_AUTH_TOKEN|HF_TOKEN|aws_credentials|--password[ =]"
    values = r"A[KS]IA[A-Z0-9]{16}|hf_\w{30}|[0-9a-f]{32}|PRIVATE KEY|://[^/\s]+@"
    assert not re.findall(f"{names}|{values}", (INFRA / name).read_text())
