# SEAM: rollq.cli.terminal -> rollq.cli.command
from rollq.cli.command import duration, err, note, plain, print_json, say

__all__ = ["duration", "err", "note", "plain", "print_json", "say"]
