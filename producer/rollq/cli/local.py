"""Released programs import `local_fleet` from here."""

from rollq.local.fleet import LocalFleet, local_fleet

__all__ = ["LocalFleet", "local_fleet"]
