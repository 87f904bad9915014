"""Bounds on whole steps of the engine on V100s, launch by launch. Needs no GPU."""
