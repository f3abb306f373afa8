"""What every layer shares: the loop IR, its index algebra, targets, and a few small services."""
