"""The clients, and all that their calls do."""

from rollq.client.client import Client

__all__ = ["Client"]
