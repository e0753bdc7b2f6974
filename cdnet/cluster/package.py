"""A compiled pipeline: its version's name, and whether given parameters can work with it."""

import hashlib
from collections.abc import Mapping
from typing import Any

import yaml

from cdnet.cluster import limits
from cdnet.errors import Refusal
from cdnet.wording import examples

_PLACES = ("slides", "labels", "store", "model", "features")


class Package:
    def __init__(self, text: bytes, source: str, description: str = "") -> None:
        try:
            self._spec, *platforms = yaml.safe_load_all(text)
            self.name: str = self._spec["pipelineInfo"]["name"]
            self._inputs: dict[str, Any] = self._spec["root"].get("inputDefinitions", {}).get("parameters", {})
        except (yaml.YAMLError, ValueError, KeyError, TypeError):
            raise Refusal(f"{source} is not a compiled Kubeflow pipeline.") from None
        self.text, self.description = text, description
        # Kubeflow cannot change a version's description, so another description makes another version.
        digest = hashlib.sha256(text + description.encode()).hexdigest()
        self.version = f"{self.name}-{digest[:12]}"
        self._mounts = {
            mount["mountPath"]
            for platform in platforms
            for task in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values()
            for mount in task.get("pvcMount", ())
        }

    def described(self, description: str) -> "Package":
        return Package(self.text, self.name, description)

    def takes(self, name: str) -> bool:
        return name in self._inputs

    def default(self, name: str) -> Any:
        return self._inputs.get(name, {}).get("defaultValue")

    def checked(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters in their declared types. What would fail on the cluster, after its retries, fails here."""
        if unknown := [name for name in parameters if not self.takes(name)]:
            raise Refusal(f"The pipeline {self.name} has no parameter {unknown[0]}. It has: {examples(self._inputs)}.")
        for name in ("slides", "store") if self.takes("model") else ("slides", "labels", "store"):
            if self.takes(name) and not parameters.get(name, self.default(name)):
                raise Refusal(f"--{name} is needed.")
        for name in _PLACES:
            for place in str(parameters.get(name, "")).splitlines():
                self.check_reach(f"--{name}", place)
        limits.check_parameters(parameters)
        return {name: self._typed(name, value) for name, value in parameters.items()}

    def check_reach(self, what: str, place: str) -> None:
        if not f"{place}/".startswith(("gs://", *(f"{mount}/" for mount in self._mounts))):
            mounted = f"a path under {examples(self._mounts)}" if self._mounts else "a path on a --volume"
            raise Refusal(f"The cluster cannot reach {what} {place}. Give a gs:// URI, or {mounted}.")

    def _typed(self, name: str, value: Any) -> Any:
        kind = self._inputs[name]["parameterType"]
        try:
            if kind in ("STRING", "NUMBER_INTEGER", "NUMBER_DOUBLE"):
                return {"STRING": str, "NUMBER_INTEGER": int, "NUMBER_DOUBLE": float}[kind](value)
            return yaml.safe_load(value) if isinstance(value, str) else value
        except (ValueError, yaml.YAMLError):
            raise Refusal(f"The pipeline's parameter {name} cannot be {value!r}.") from None
