"""Benchmarks of dataset-service beside its peers; run them with `python -m benchmarks`."""
