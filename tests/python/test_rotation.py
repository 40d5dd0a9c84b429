"""The share of the full tests that `make test` runs."""

from rotation import BUDGET, LONGEST, share_of

COSTS = {f"test_{number}": 1 + number % LONGEST for number in range(200)}


def test_every_seed_fills_the_budget_and_every_test_gets_its_turn():
    shares = [share_of(COSTS | {"download": None, "long": LONGEST + 1}, n) for n in range(500)]
    assert set().union(*shares) == set(COSTS)
    assert all(BUDGET - 5 < sum(map(COSTS.get, share)) <= BUDGET for share in shares)


def test_the_order_of_collection_does_not_matter():
    assert share_of(COSTS, "1a2b3c") == share_of(dict(reversed(COSTS.items())), "1a2b3c")
