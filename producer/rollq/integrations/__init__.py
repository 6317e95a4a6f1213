"""Thin, optional adapters to other programs."""
