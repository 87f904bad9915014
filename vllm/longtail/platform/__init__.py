"""Our subclasses of upstream's platforms: one each for Volta, GCN and the CPU."""
