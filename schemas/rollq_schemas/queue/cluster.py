"""Nothing imports this."""  # SEAM: queue.cluster -> queue.urls; goes with its line in pyproject.toml
