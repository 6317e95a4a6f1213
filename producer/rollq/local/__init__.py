"""A worker and a Redis on this machine, for `rollq run`, `rollq verify` and users' tests."""
