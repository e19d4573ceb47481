"""A run's folder: its launches, checkpoints and metrics, and how a launch saves and resumes there."""
