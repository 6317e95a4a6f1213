"""Checks a fleet's rollouts against transformers, for `rollq verify` and the tests."""
