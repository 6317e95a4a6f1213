"""`make bench`. README.md has the methods, and docs/performance.md the figures."""
