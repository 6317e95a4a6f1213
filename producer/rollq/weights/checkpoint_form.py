"""Moved."""

# SEAM: rollq.weights.checkpoint_form -> rollq.weights.export
from rollq.weights.export import config_files as config_files
