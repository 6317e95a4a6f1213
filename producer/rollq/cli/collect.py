from rollq.cli.data_sets import collect  # SEAM: cli.collect -> cli.data_sets

__all__ = ["collect"]
