# SEAM: this module -> rollq.episodes.rows (of_branches -> trajectories_of, Trajectory.of -> Branch.of)

from rollq.episodes.rows import NOT_SAMPLED, Trajectory, rollouts_of, trajectories_of

of_branches = trajectories_of
__all__ = ["NOT_SAMPLED", "Trajectory", "of_branches", "rollouts_of"]
