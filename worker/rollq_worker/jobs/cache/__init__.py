"""Admission by the KV cache: what jobs and waiting conversations hold of it, and who may have the rest."""
