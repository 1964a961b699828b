"""The speed and memory of each file format."""
