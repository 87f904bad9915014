"""Which files, names and settings a folder means. See docs/checkpoints.md."""
