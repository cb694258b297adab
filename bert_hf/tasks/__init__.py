"""One package a task. Nothing outside this folder asks which task it serves."""
