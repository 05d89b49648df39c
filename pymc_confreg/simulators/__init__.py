"""Sources of fresh trajectories."""
