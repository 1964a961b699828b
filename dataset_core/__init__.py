"""What the client, the dispatcher and the worker share. Nothing here is public on its own."""
