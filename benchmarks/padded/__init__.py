"""Padded batches and audio, beside the DataLoader and tf.data service."""
