"""The guard against weights that were dropped, or never loaded."""
