"""vLLM as an engine. No other folder imports vLLM."""
