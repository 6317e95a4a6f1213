"""The worker as a process: arq, replicas, engine restarts, logs and metrics."""
