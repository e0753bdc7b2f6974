"""The pods that Kubeflow Pipelines 2.17 makes of a compiled pipeline's tasks.

The rules are in its backend/src/v2/driver and backend/src/v2/compiler/argocompiler, and the fields in its
kubernetes_executor_config.proto.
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
    """Returns each task's pod spec, without Kubeflow's own containers, launcher and volumes."""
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
    volumes, mounts = _volumes(config)
    # Kubeflow hardens the container, but by default leaves its user to the image.
    security = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    for field, value in config.get("securityContext", {}).items():
        security[field] = int(value) if isinstance(value, str) else value
    main = {name: container[name] for name in ("image", "command", "args")}
    main |= {"name": "main", "env": _variables(container, config), "resources": _resources(container["resources"])}
    return {
        "containers": [main | {"volumeMounts": mounts, "securityContext": security}],
        "volumes": volumes,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "serviceAccountName": "pipeline-runner",
        "restartPolicy": "Never",
        "nodeSelector": config.get("nodeSelector", {}).get("labels", {}),
        "tolerations": config.get("tolerations", []),
        "activeDeadlineSeconds": int(config["activeDeadlineSeconds"]),
    }


def _variables(container, config):
    env = list(container["env"])
    for secret in config.get("secretAsEnv", []):
        name = secret["secretNameParameter"]["runtimeValue"]["constant"]
        for pair in secret["keyToEnv"]:
            source = {"secretKeyRef": {"name": name, "key": pair["secretKey"]}}
            env.append({"name": pair["envVar"], "valueFrom": source})
    fields = {"KFP_POD_NAME": "metadata.name", "KFP_POD_UID": "metadata.uid"}
    fields |= {field["name"]: field["fieldPath"] for field in config.get("fieldPathAsEnv", [])}
    return env + [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()]


def _resources(given):
    resources = {"requests": {"cpu": given["resourceCpuRequest"], "memory": given["resourceMemoryRequest"]}}
    if "accelerator" in given:
        resources["limits"] = {given["accelerator"]["resourceType"]: given["accelerator"]["resourceCount"]}
    return resources


def _volumes(config):
    volumes, mounts = [], []
    for mount in config.get("pvcMount", []):
        claim = mount["pvcNameParameter"]["runtimeValue"]["constant"]
        volumes.append({"name": claim, "persistentVolumeClaim": {"claimName": claim}})
        mounts.append({"name": claim, "mountPath": mount["mountPath"]})
    for mount in config.get("emptyDirMounts", []):
        source = {field: mount[field] for field in ("medium", "sizeLimit") if field in mount}
        volumes.append({"name": mount["volumeName"], "emptyDir": source})
        mounts.append({"name": mount["volumeName"], "mountPath": mount["mountPath"]})
    return volumes, mounts
