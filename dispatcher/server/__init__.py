"""The sockets, threads and database around the state machine."""
