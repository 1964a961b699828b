"""Many small jobs, each beside the peers."""
