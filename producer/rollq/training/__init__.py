"""What a training loop builds on the client: streams, sessions and padded batches."""
