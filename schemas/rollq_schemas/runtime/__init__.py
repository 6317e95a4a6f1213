"""How producers and workers both keep track of their tasks and their child processes."""
