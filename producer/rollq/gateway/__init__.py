"""The HTTP API of `vllm serve` in front of queues. It needs the `gateway` extra. `app.py` has the table of routes."""
