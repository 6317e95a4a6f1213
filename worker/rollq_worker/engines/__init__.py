"""What generates tokens: vLLM, and a simulation of it."""
