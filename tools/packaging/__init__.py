"""Turn the patched tree and a target's binaries into a wheel or an editable install."""
