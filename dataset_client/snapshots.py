"""Snapshots."""

__all__: list[str] = []
