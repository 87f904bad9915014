"""Times the variants that passed their check, and picks the fastest."""
