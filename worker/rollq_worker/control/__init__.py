"""Following the control record: pauses, sleep, weights and adapters."""
