# SEAM: this module -> rollq.episodes

