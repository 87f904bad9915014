"""The pinned upstream release, and our patches on top of it."""
