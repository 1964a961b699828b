"""Starting a cluster on this machine, and meeting the other ranks."""
