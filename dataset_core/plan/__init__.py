"""A pipeline as frozen data, and sending it to workers."""
