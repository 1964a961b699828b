"""Where files are kept. docs/storage.md describes each kind of store."""
