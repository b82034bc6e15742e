#!/usr/bin/env python3
"""Write seeded planning scenarios: a NodePool, DaemonSets and pending workloads.

crates/dev/bench/scripts/generate.py FOLDER [--seed N] [--growth] [NAME ...]
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import Any

Json = dict[str, Any]
Documents = Iterator[Json]

ZONE = "topology.kubernetes.io/zone"
HOSTNAME = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
ZONES = ["us-east-1a", "us-east-1b", "us-east-1c"]
GPU = "nvidia.com/gpu"


def requirement(key: str, *values: str, operator: str = "In") -> Json:
    return {"key": key, "operator": operator, "values": list(values)}


def container(millicores: int, mebibytes: int, gpus: int = 0) -> Json:
    resources: Json = {"requests": {"cpu": f"{millicores}m", "memory": f"{mebibytes}Mi"}}
    if gpus:
        resources["limits"] = {GPU: gpus}
    return {"name": "main", "image": "registry.example/app", "resources": resources}


def workload(name: str, replicas: int | None, main: Json, rules: Json | None = None) -> Json:
    """A Deployment, or without replicas a DaemonSet."""
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [main], **(rules or {})}}
    spec: Json = {"selector": {"matchLabels": labels}, "template": template}
    if replicas is not None:
        spec["replicas"] = replicas
    kind = "DaemonSet" if replicas is None else "Deployment"
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def term(name: str, key: str) -> Json:
    return {"topologyKey": key, "labelSelector": {"matchLabels": {"app": name}}}


def spread(name: str, *skews: tuple[str, int]) -> Json:
    rules = [{**term(name, key), "maxSkew": skew, "whenUnsatisfiable": "DoNotSchedule"} for key, skew in skews]
    return {"topologySpreadConstraints": rules}


def one_a_node(name: str) -> Json:
    return {"affinity": {"podAntiAffinity": {REQUIRED: [term(name, HOSTNAME)]}}}


def platform(categories: str = "cmr", *, mixed: bool = False) -> Documents:
    """The pool, its node class and the DaemonSets. A mixed pool allows spot and both architectures."""
    requirements = [
        requirement("kubernetes.io/arch", "amd64", *(["arm64"] if mixed else [])),
        requirement("karpenter.sh/capacity-type", "on-demand", *(["spot"] if mixed else [])),
        requirement("karpenter.k8s.aws/instance-category", *categories),
        requirement("karpenter.k8s.aws/instance-generation", "2", operator="Gt"),
        requirement(ZONE, *ZONES),
    ]
    reference = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}
    pool = {"template": {"spec": {"nodeClassRef": reference, "requirements": requirements}}}
    yield {"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "default"}, "spec": pool}
    tagged = [{"tags": {"cluster": "bench"}}]
    node_class = {
        "role": "bench-node",
        "amiSelectorTerms": [{"alias": "al2023@latest"}],
        "subnetSelectorTerms": tagged,
        "securityGroupSelectorTerms": tagged,
    }
    yield {
        "apiVersion": "karpenter.k8s.aws/v1",
        "kind": "EC2NodeClass",
        "metadata": {"name": "default"},
        "spec": node_class,
    }
    for name, millicores, mebibytes in [("network", 150, 128), ("storage", 40, 120), ("telemetry", 260, 160)]:
        yield workload(name, None, container(millicores, mebibytes), {"tolerations": [{"operator": "Exists"}]})


def sizes(random: Random, pods: int) -> Iterator[tuple[str, int]]:
    """Names and replica counts that add up to `pods`: most services are small, a few are large."""
    index = 0
    while pods:
        replicas = min(pods, 300, 1 + int(random.lognormvariate(1.7, 1.15)))
        yield f"service-{index}", replicas
        pods, index = pods - replicas, index + 1


def service_container(random: Random) -> Json:
    millicores = random.choices([50, 100, 250, 500, 1000, 2000, 4000], [8, 20, 26, 21, 15, 8, 2])[0]
    return container(millicores, millicores * random.choices([1, 2, 4, 8], [2, 4, 3, 1])[0] * 1024 // 1000)


def services(random: Random, pods: int, *, mixed: bool = False) -> Documents:
    yield from platform(mixed=mixed)
    for name, replicas in sizes(random, pods):
        rules = spread(name, (ZONE, 1)) if replicas > 1 and random.random() < 0.4 else {}
        if 1 < replicas <= 12 and random.random() < 0.2:
            rules |= one_a_node(name)
        if mixed and random.random() < 0.4:
            rules["nodeSelector"] = {"kubernetes.io/arch": "amd64"}
        yield workload(name, replicas, service_container(random), rules)


def topology(random: Random, pods: int) -> Documents:
    yield from platform()
    for index in range(pods // 20):
        name = f"service-{index}"
        together = {"affinity": {"podAffinity": {REQUIRED: [term(name, ZONE)]}}}
        rules = [{}, spread(name, (ZONE, 1)), spread(name, (ZONE, 1), (HOSTNAME, 2)), together, one_a_node(name)]
        main = container(random.choice([100, 250, 500, 1000, 1500]), random.choice([100, 256, 512, 1024, 2048, 4096]))
        yield workload(name, 20, main, rules[index % len(rules)])


def unique(random: Random, pods: int) -> Documents:
    yield from platform()
    for index in range(pods):
        millicores = min(8000, 20 + int(random.lognormvariate(5.7, 1.0)))
        yield workload(f"pod-{index}", 1, container(millicores, int(millicores * 2 ** random.uniform(0, 3))))


def apart(random: Random, pods: int) -> Documents:
    yield from platform()
    for name, replicas in sizes(random, pods):
        yield workload(name, replicas, service_container(random), one_a_node(name))


def batch(random: Random, pods: int, *, gpus: bool = False) -> Documents:
    """Large pods, so that few fit a node."""
    yield from platform("gp" if gpus else "cmr")
    shapes = 60 if gpus else 25
    weights = [1 / rank for rank in range(1, shapes + 1)]
    chosen = random.choices(range(shapes), weights, k=pods)
    for index in sorted(set(chosen)):
        count = random.choices([1, 2, 4], [12, 2, 1])[0] if gpus else 0
        millicores = random.randrange(3000, 20_000 if gpus else 32_000, 100) * max(count, 1)
        main = container(millicores, int(millicores * random.uniform(1.2, 5)), count)
        yield workload(f"job-{index}", chosen.count(index), main)


def on_existing_nodes(random: Random, pods: int) -> Documents:
    """5,000 nodes that are nearly full, with a pod each."""
    room = {"cpu": "8", "memory": "32Gi", "pods": "58"}
    status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    for index in range(5000):
        name = f"node-{index}"
        labels = {HOSTNAME: name, ZONE: ZONES[index % 3], "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
        yield {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status}
        spec = {"nodeName": name, "containers": [container(random.randrange(7400, 8000, 50), 20_000)]}
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"resident-{index}"}, "spec": spec}
    yield from services(random, pods)


Scenarios = dict[str, Callable[[Random], Documents]]

STANDARD: Scenarios = {
    "services-500": lambda random: services(random, 500),
    "services-5k": lambda random: services(random, 5000),
    "services-50k": lambda random: services(random, 50_000),
    "mixed-5k": lambda random: services(random, 5000, mixed=True),
    "topology-1k": lambda random: topology(random, 1000),
    "topology-5k": lambda random: topology(random, 5000),
    "unique-2k": lambda random: unique(random, 2000),
    "batch-cpu-1k": lambda random: batch(random, 1000),
    "batch-gpu-4k": lambda random: batch(random, 4000, gpus=True),
}
GROWTH: Scenarios = {
    "unique-5k": lambda random: unique(random, 5000),
    "unique-50k": lambda random: unique(random, 50_000),
    "apart-5k": lambda random: apart(random, 5000),
    "apart-50k": lambda random: apart(random, 50_000),
    "existing-5k": lambda random: on_existing_nodes(random, 5000),
    "existing-50k": lambda random: on_existing_nodes(random, 50_000),
}


def main() -> None:
    every = STANDARD | GROWTH
    parser = argparse.ArgumentParser(description="Write seeded planning scenarios.", epilog=", ".join(every))
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these scenarios")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--growth", action="store_true", help="also the pairs that show growth with size")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.names if name not in every]:
        parser.error(f"no scenario is named {', '.join(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or (every if arguments.growth else STANDARD):
        # JSON is YAML, and needs no package to write.
        documents = map(json.dumps, every[name](Random(f"{name}/{arguments.seed}")))
        (arguments.folder / f"{name}.yaml").write_text("".join(f"---\n{document}\n" for document in documents))


if __name__ == "__main__":
    main()
