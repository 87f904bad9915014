"""Every architecture of upstream's registry, shrunk and run on a mocked card."""
