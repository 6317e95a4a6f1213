from rollq.cli.data_sets import submit  # SEAM: cli.submit -> cli.data_sets

__all__ = ["submit"]
