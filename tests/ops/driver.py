"""The pods that Kubeflow Pipelines 2.17 makes of a compiled pipeline's tasks.

The rules are in its backend/src/v2/driver, and the fields in its kubernetes_executor_config.proto.
"""

_KNOWN_FIELDS = {
    "activeDeadlineSeconds",
    "emptyDirMounts",
    "fieldPathAsEnv",
    "nodeSelector",
    "podMetadata",
    "pvcMount",
    "secretAsEnv",
    "securityContext",
    "tolerations",
}
"""Those of the server's fields that cdnet uses. The server refuses a field that only a later `kfp` knows."""


def unknown_fields(platform):
    return {field for config in _configs(platform).values() for field in config} - _KNOWN_FIELDS


def pods_of(spec, platform):
    """Returns each task's pod spec, without its volumes and without Kubeflow's own containers."""
    configs = _configs(platform)
    executors = spec["deploymentSpec"]["executors"]
    return {name.removeprefix("exec-"): _pod(each["container"], configs[name]) for name, each in executors.items()}


def variables_of(pod):
    """Returns each variable's value, or else its source."""
    (container,) = pod["containers"]
    return {each["name"]: each.get("valueFrom") or each.get("value", "") for each in container["env"]}


def _configs(platform):
    return platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]


def _pod(container, config):
    env = list(container["env"])
    for secret in config.get("secretAsEnv", []):
        name = secret["secretNameParameter"]["runtimeValue"]["constant"]
        for pair in secret["keyToEnv"]:
            source = {"secretKeyRef": {"name": name, "key": pair["secretKey"]}}
            env.append({"name": pair["envVar"], "valueFrom": source})
    for field in config.get("fieldPathAsEnv", []):
        env.append({"name": field["name"], "valueFrom": {"fieldRef": {"fieldPath": field["fieldPath"]}}})

    given = container["resources"]
    resources = {"requests": {"cpu": given["resourceCpuRequest"], "memory": given["resourceMemoryRequest"]}}
    if "accelerator" in given:
        resources["limits"] = {given["accelerator"]["resourceType"]: given["accelerator"]["resourceCount"]}
    return {
        "containers": [{"name": "main", "image": container["image"], "env": env, "resources": resources}],
        "nodeSelector": config.get("nodeSelector", {}).get("labels", {}),
        "tolerations": config.get("tolerations", []),
        "activeDeadlineSeconds": int(config["activeDeadlineSeconds"]),
    }
