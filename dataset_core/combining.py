"""Combining pipelines."""

__all__: list[str] = []
