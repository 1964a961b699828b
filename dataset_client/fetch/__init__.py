"""Bringing batches to the trainer ahead of time."""
