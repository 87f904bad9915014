"""What we know of chips, and of the wheels that are built for them.

The build loads this package by its path, before vLLM or torch is installed. So it
imports only the standard library and, by relative imports, itself.
"""
