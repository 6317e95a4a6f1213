"""`python -m rollq`."""

from rollq.cli import main

main()
