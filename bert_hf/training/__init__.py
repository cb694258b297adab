"""PackedTrainer, and what it needs. Knows no file format."""
