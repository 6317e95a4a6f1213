"""Moved."""

# SEAM: rollq_worker.control.staging -> rollq_worker.control.fetcher
from rollq_worker.control.fetcher import Stage as Stage
