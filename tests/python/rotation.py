"""Chooses the share of the tests marked `full` that a seed runs."""

import hashlib

# In seconds of one core, with cold caches. Two cores take about a minute over the share even if
# its longest test comes last.
BUDGET = 80
LONGEST = 25


def share_of(costs, seed):
    """The names that fill the budget, in an order that the seed gives. `costs` has None for a test
    that never rotates."""
    share, left = [], BUDGET
    for name in sorted(costs, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest()):
        if costs[name] is not None and costs[name] <= min(left, LONGEST):
            share.append(name)
            left -= costs[name]
    return share
