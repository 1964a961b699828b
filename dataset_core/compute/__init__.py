"""Running plans: describing a dataset, and computing its blocks."""
