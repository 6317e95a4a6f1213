"""What producers and workers agree on. Internal: programs import these names from `rollq`."""
