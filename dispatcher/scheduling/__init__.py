"""Which block is computed where, and where it is kept."""
