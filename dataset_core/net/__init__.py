"""Addresses, credentials, gRPC set-up and the framing of data sockets."""
