"""Running a trained model, and scoring its answers."""
