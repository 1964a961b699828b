"""Saving a position, and finding it again in a pipeline that may have changed. docs/resume.md describes both."""
