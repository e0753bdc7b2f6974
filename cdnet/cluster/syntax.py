"""Reads the options that give pods their node selectors, tolerations and variables, by Kubernetes' rules for each.

A refusal never repeats the text of a variable, which may be a secret that was typed by mistake.
"""

import re
from collections.abc import Sequence

from cdnet.errors import Refusal

_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_DNS_NAME = rf"(?![-a-z0-9.]{{254}}){_DNS_LABEL}(?:\.{_DNS_LABEL})*"
_WORD = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?P<key>(?:{_DNS_NAME}/)?{_WORD})"
_VALUE = rf"(?P<value>{_WORD}|)"
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")

_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
_RESERVED_PREFIXES = ("ARGO_", "CDNET_", "KFP_", "PET_")
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|KEY|KEY_ID)$", re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*:[^/\s]*@")
_EXPANDED = ("$(", "$$", "{{")
"""Kubernetes rewrites the first two in a value, and Argo the third. `$(NAME)` could copy a secret into the TrainJob."""


def labels(option: str, texts: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        match = re.fullmatch(f"{_KEY}={_VALUE}", text)
        if not match:
            raise Refusal(f"{option} {text!r} is not a node's label. Write KEY=VALUE, as in example.org/pool=large.")
        if match["key"] in found:
            raise Refusal(f"{option} gives {match['key']} twice, but a node has one value for a label. Give it once.")
        found[match["key"]] = match["value"]
    return found


def tolerations(option: str, texts: Sequence[str]) -> list[dict[str, str]]:
    """Reads taints as `kubectl taint` takes them. A value or an effect that is left out matches any."""
    found = []
    for text in texts:
        match = re.fullmatch(f"{_KEY}(?:={_VALUE})?(?::(?P<effect>{'|'.join(_EFFECTS)}))?", text)
        if not match:
            raise Refusal(
                f"{option} {text!r} is not a taint. Write KEY[=VALUE][:EFFECT], as in nvidia.com/gpu:NoSchedule. "
                f"The effects are {', '.join(_EFFECTS)}."
            )
        parts = {name: part for name, part in match.groupdict().items() if part}
        found.append(parts | {"operator": "Exists" if match["value"] is None else "Equal"})
    return found


def variables(plain: Sequence[str], secret: Sequence[str]) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
    """Returns the values that --env gives, and the references that --secret gives, each by its variable's name."""
    values = [_plain_variable(text) for text in plain]
    references = [_secret_variable(text) for text in secret]
    names = [name for name, _ in values] + [name for name, _ in references]
    for name in names:
        if name.startswith(_RESERVED_PREFIXES):
            prefixes = ", ".join(_RESERVED_PREFIXES)
            raise Refusal(f"The variable {name} cannot be set. Kubeflow and cdnet own the prefixes {prefixes}.")
        if names.count(name) > 1:
            raise Refusal(f"The variable {name} is given twice by --env and --secret. Give it once.")
    return dict(values), dict(references)


def _plain_variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(_VARIABLE, name):
        raise Refusal("An --env is written NAME=VALUE. The name has only letters, digits and underscores.")
    if _SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value):
        raise Refusal(
            f"--env {name} looks like a secret, and anyone who can see the pipeline could read it. "
            f"Put it in a Kubernetes Secret, and give --secret {name}=SECRET:KEY."
        )
    for mark in _EXPANDED:
        if mark in value:
            raise Refusal(f"The value of --env {name} has `{mark}`, which the cluster rewrites. Give it as a --secret.")
    return name, value


def _secret_variable(text: str) -> tuple[str, dict[str, str]]:
    match = re.fullmatch(rf"(?:(?P<variable>[^=]+)=)?(?P<name>{_DNS_NAME}):(?P<key>[-.\w]{{1,253}})", text, re.ASCII)
    if not match or not re.fullmatch(_VARIABLE, match["variable"] or match["key"]):
        raise Refusal(
            "A --secret names a Kubernetes Secret and a key in it, and never holds the value. Write SECRET:KEY, "
            "as in huggingface:HF_TOKEN. If the key is not the variable's name, write NAME=SECRET:KEY."
        )
    return match["variable"] or match["key"], {"name": match["name"], "key": match["key"]}
