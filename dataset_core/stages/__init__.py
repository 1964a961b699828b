"""Block stages: the transforms that workers apply to one block at a time."""
