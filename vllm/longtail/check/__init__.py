"""Whether a checkpoint will run on a card, and fit. See docs/check.md.

The engine itself builds and loads the model, with no card and no values. It fixes its
platform as it is imported, so `machine.prepare` has to run before the other modules
here are imported. Only `verdict` is exempt.
"""
