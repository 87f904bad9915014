"""Checks of built wheels, which need no card."""
