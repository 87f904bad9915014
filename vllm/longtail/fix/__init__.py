"""Write out the repairs that the engine makes in memory. See docs/checkpoints.md."""
