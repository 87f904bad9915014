"""Lets the user's card check our kernels, and choose among them. See docs/tuning.md."""
