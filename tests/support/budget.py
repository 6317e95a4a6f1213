"""A result budget that a few jobs fill."""

from rollq import Sampling

BUDGET = 30_000
LONG = Sampling(max_tokens=1000, seed=1)
"""A result has 8 kB, so the budget holds three."""


def age(server, queue, name):
    """Make all that a sorted set lists look long past."""
    key = f"rollq:{{{queue}}}:{name}"
    for member in server.admin.zrange(key, 0, -1):
        server.admin.zadd(key, {member: 1}, xx=True)
