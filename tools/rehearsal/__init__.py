"""Run the real GPU engine against a mocked card. See docs/dev/rehearsal.md."""
