"""A dataset's side of its conversation with the dispatcher."""
