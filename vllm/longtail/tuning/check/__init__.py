"""Holds each kernel to a reference on the card, in a process that may crash or hang."""
