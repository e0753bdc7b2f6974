"""What to do about a pod that waits or has failed, going by the words that Kubernetes uses for it."""

import re

_REMEDIES = {
    r"OOMKilled|low on resource: memory": "It ran out of memory. Raise --memory-gib, or give it fewer cores.",
    r'EmptyDir volume "scratch" exceeds': "It filled its disk. Raise --scratch-gb.",
    r"low on resource: ephemeral-storage": "Its node's disk was full. Lower --scratch-gb, or use larger disks.",
    r"longer than the specified deadline": "It reached its time limit. Raise --task-hours.",
    r"imminent node shutdown|^pod deleted": "Its pod was taken away. Submit the run again, and it skips what is done.",
    r"Insufficient (cpu|memory)": "If no node is that large, lower --cores, --cores-per-gpu or --memory-gib.",
    r"Insufficient nvidia.com/gpu": "If no node has that many GPUs, lower --gpus.",
    r"untolerated taint": "To use the tainted nodes, give --toleration or --gpu-toleration.",
    r"didn't match Pod's node affinity/selector": "Check --node-selector and --gpu-node-selector.",
    r"ErrImagePull|ImagePullBackOff": "Check --image, and that the cluster may pull it.",
    r'secret "[^"]+" not found|find key \S+ in Secret': "Check --secret, or create it in the run's namespace.",
    r"s3://.* without credentials": "The pods do not have your shell's variables. Give them with --secret and --env.",
    r'persistentvolumeclaim "[^"]+" not found': "Create the claim that --volume names in the run's namespace.",
}


def remedies(reason: str) -> list[str]:
    return [remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, reason)]
