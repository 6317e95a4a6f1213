# SEAM: rollq.cli.connecting -> rollq.cli.command
from rollq.cli.command import LONG_OUTAGE_SECONDS, Address, Json, QueueName

__all__ = ["LONG_OUTAGE_SECONDS", "Address", "Json", "QueueName"]
