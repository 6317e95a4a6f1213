"""An HTTP front on a queue, for OpenAI clients. It needs the `gateway` extra."""
