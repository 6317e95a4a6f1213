"""Every Python process that a test starts runs this first, because tests/conftest.py puts it on PYTHONPATH."""

import gc

# Importing torch and vLLM makes millions of objects that all stay, and looking through them takes a third of the time.
gc.set_threshold(200_000, 50)
