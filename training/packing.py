"""Packing an optimiser step's examples into micro-batches that fit a GPU."""

import bisect
import math
from collections.abc import Sequence


def pack(lengths: Sequence[int], budget: int, ranks: int) -> list[list[int]]:
    """Group examples of like length, with at most `budget` tokens a group, padding included.

    An example past the budget runs alone. The groups come to a multiple of `ranks`, since ZeRO-3 hangs unless every
    rank runs equally many; if there are too few examples for that, the last groups are empty.
    """
    longest_first = sorted(range(len(lengths)), key=lambda i: -lengths[i])

    def fill(limit: int) -> list[list[int]]:
        groups: list[list[int]] = []
        room = 0
        for i in longest_first:
            if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= room:
                groups[-1].append(i)
                continue
            if len(groups) % ranks == 0:  # the next groups run side by side, and take as long as this example anyway
                room = max(limit, min(budget, lengths[i]))
            groups.append([i])
        return groups

    count = math.ceil(len(fill(budget)) / ranks) * ranks
    # Ranks wait for the slowest, so use the smallest limit that needs no more groups.
    groups = fill(bisect.bisect_left(range(budget), True, key=lambda limit: len(fill(limit)) <= count))
    while len(groups) < count:
        largest = max(groups, key=len)
        half = (len(largest) + 1) // 2
        groups.append(largest[half:])
        del largest[half:]
    return groups
