"""Snapshots: the output of a pipeline as files. docs/snapshots.md describes the format."""
