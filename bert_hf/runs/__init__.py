"""A run: its folder, what it was given, and what it chose."""
