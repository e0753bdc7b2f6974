"""A compiled pipeline, and the checks of a run's parameters against it."""

import hashlib
from collections.abc import Mapping
from typing import Any

import yaml

from cdnet.cluster import limits
from cdnet.errors import Refusal
from cdnet.store.backends import PREFIXES
from cdnet.wording import examples

_PATH_PARAMETERS = ("slides", "labels", "store", "model", "features")
_SCALAR_TYPES = {"STRING": str, "NUMBER_INTEGER": int, "NUMBER_DOUBLE": float}


class Package:
    """The YAML of a compiled pipeline, which Kubeflow calls a package. `source` names it in messages."""

    def __init__(self, text: bytes, source: str, description: str = "") -> None:
        try:
            spec, *platforms = yaml.safe_load_all(text)
            self.name: str = spec["pipelineInfo"]["name"]
            self._inputs: dict[str, Any] = spec["root"].get("inputDefinitions", {}).get("parameters", {})
        except (yaml.YAMLError, ValueError, KeyError, TypeError):
            raise Refusal(f"{source} is not a compiled Kubeflow pipeline.") from None
        self.text = text
        self.description = description
        # Kubeflow cannot change a version's description, so another description makes another version.
        digest = hashlib.sha256(text + description.encode()).hexdigest()
        self.version = f"{self.name}-{digest[:12]}"
        self._mounts: set[str] = set()
        for platform in platforms:
            for task in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values():
                self._mounts.update(mount["mountPath"] for mount in task.get("pvcMount", ()))

    def with_description(self, description: str) -> "Package":
        return Package(self.text, self.name, description)

    def takes(self, name: str) -> bool:
        return name in self._inputs

    def default(self, name: str) -> Any:
        return self._inputs.get(name, {}).get("defaultValue")

    def check_parameters(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the parameters in their declared types, and refuses any that would fail on the cluster."""
        for name in parameters:
            if not self.takes(name):
                raise Refusal(f"The pipeline {self.name} has no parameter {name}. It has: {', '.join(self._inputs)}.")
        source = "features" if parameters.get("features") else "slides"
        required = (source, "store") if self.takes("model") else (source, "labels", "store")
        for name in required:
            if self.takes(name) and not parameters.get(name, self.default(name)):
                raise Refusal(f"--{name} is needed.")
        for name in _PATH_PARAMETERS:
            for path in str(parameters.get(name, "")).splitlines():
                self.check_reachable(f"--{name}", path)
        limits.check_parameters(parameters)
        return {name: self._convert(name, value) for name, value in parameters.items()}

    def check_reachable(self, what: str, path: str) -> None:
        """Refuses a path that is neither in a bucket nor on a volume that the tasks mount."""
        prefixes = (*PREFIXES, *(f"{mount}/" for mount in self._mounts))
        if not f"{path}/".startswith(prefixes):
            mounted = f"a path under {examples(self._mounts)}" if self._mounts else "a path on a --volume"
            raise Refusal(f"The cluster cannot reach {what} {path}. Give a {' or '.join(PREFIXES)} URI, or {mounted}.")

    def _convert(self, name: str, value: Any) -> Any:
        kind = self._inputs[name]["parameterType"]
        try:
            if kind in _SCALAR_TYPES:
                return _SCALAR_TYPES[kind](value)
            return yaml.safe_load(value) if isinstance(value, str) else value
        except (ValueError, yaml.YAMLError):
            raise Refusal(f"The pipeline's parameter {name} cannot be {value!r}. Its type is {kind}.") from None
