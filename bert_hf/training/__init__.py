"""The Trainer subclass and what it needs. Knows no file format."""
