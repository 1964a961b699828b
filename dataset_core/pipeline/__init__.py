"""The calls that users build pipelines with."""
