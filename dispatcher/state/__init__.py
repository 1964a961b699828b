"""Jobs and their clients, as a state machine."""
