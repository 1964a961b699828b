"""Columns as Arrow arrays, as NumPy arrays and as rows."""
