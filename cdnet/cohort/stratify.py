"""Assigning groups of slides to splits, so that each split gets its share of every class."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from functools import partial


def stratify(
    groups: Mapping[str, Mapping[str, int]], shares: Mapping[str, float], fixed: Mapping[str, str], seed: int
) -> dict[str, str]:
    """Returns each group's split. `groups` counts patients by class, and a group in `fixed` keeps its split.

    Large groups are assigned first, each to the split where it adds least to the squared class counts, weighted by
    the shares. For single patients this is Sainte-Laguë apportionment, class by class. The result depends
    only on the groups' names and the seed, never on their order.
    """
    totals: Counter[str] = Counter()
    assigned: dict[str, Counter[str]] = {split: Counter() for split in shares}
    splits = {name: fixed[name] for name in groups if name in fixed}
    for name, group in groups.items():
        _add(group, totals)
        if name in splits:
            _add(group, assigned[splits[name]])

    def cost(group: list[tuple[str, int]], split: str) -> tuple[float, float]:
        counts = assigned[split]
        growth = sum([n * (2 * counts[label] + n) / totals[label] for label, n in group])
        return growth / shares[split], counts.total() / shares[split]

    def order(name: str) -> tuple[int, bytes]:
        return -sum(groups[name].values()), hashlib.sha256(f"{seed}/{name}".encode()).digest()

    for name in sorted(groups.keys() - splits.keys(), key=order):
        splits[name] = min(shares, key=partial(cost, sorted(groups[name].items())))
        _add(groups[name], assigned[splits[name]])
    return splits


def _add(group: Mapping[str, int], counts: Counter[str]) -> None:
    for label, number in group.items():  # This is several times as fast as `Counter.update`.
        counts[label] += number
