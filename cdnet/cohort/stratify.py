"""Dealing groups of slides to sides, so that each side gets its share of every class."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from functools import partial


def stratify(
    groups: Mapping[str, Mapping[str, int]], shares: Mapping[str, float], fixed: Mapping[str, str], seed: int
) -> dict[str, str]:
    """Each group's side. `groups` counts patients by class; a group in `fixed` stays where it is.

    Large groups go first, each to the side where it adds least to the squared counts weighed by the
    shares. For single patients this is Sainte-Laguë apportionment, class by class. The result depends
    on the names and the seed alone, never on their order.
    """
    totals: Counter[str] = Counter()
    held: dict[str, Counter[str]] = {side: Counter() for side in shares}
    sides = {name: fixed[name] for name in groups if name in fixed}
    for name, group in groups.items():
        _add(group, totals)
        if name in sides:
            _add(group, held[sides[name]])

    def cost(group: list[tuple[str, int]], side: str) -> tuple[float, float]:
        growth = sum([n * (2 * held[side][label] + n) / totals[label] for label, n in group])
        return growth / shares[side], held[side].total() / shares[side]

    def turn(name: str) -> tuple[int, bytes]:
        return -sum(groups[name].values()), hashlib.sha256(f"{seed}/{name}".encode()).digest()

    for name in sorted(groups.keys() - sides.keys(), key=turn):
        sides[name] = min(shares, key=partial(cost, sorted(groups[name].items())))
        _add(groups[name], held[sides[name]])
    return sides


def _add(group: Mapping[str, int], counts: Counter[str]) -> None:
    for label, number in group.items():  # several times as quick as `Counter.update`
        counts[label] += number
