"""Fetching rows of stored blocks from workers."""
