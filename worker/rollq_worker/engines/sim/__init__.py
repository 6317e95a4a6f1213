"""The simulated engine, for fault tests, queue benchmarks and users' unit tests. It runs no model."""
