"""The path of a job through a worker: claimed, run in the engine, written back."""
