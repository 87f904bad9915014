"""Architectures whose code in upstream needs mending, replacing or refusing."""
