"""Models into and out of other forms."""
