"""Find failures untold: survey, send episodes, and confirm, shrink and steer round whatever shows."""
