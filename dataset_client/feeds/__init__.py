"""What the framework adaptors share."""
