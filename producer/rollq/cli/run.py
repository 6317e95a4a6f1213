from rollq.cli.data_sets import run  # SEAM: cli.run -> cli.data_sets

__all__ = ["run"]
