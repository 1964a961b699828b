"""Limits on what a client may ask of the servers. docs/security.md lists them."""

MIB = 1 << 20

PLAN_BYTES = 768 * MIB
MESSAGE_BYTES = PLAN_BYTES + 256 * MIB
LENT_BYTES = 4 * MIB  # a smaller block is copied, since each one that a trainer keeps takes up a connection
ROW_BYTES = 512 * MIB
FETCH_REQUEST_BYTES = 64 * MIB
GATHER_PAYLOAD_BYTES = MIB
TOKEN_BYTES = 1024
OPEN_JOBS = 1024
OPEN_CALLS = 8192
DATA_CONNECTIONS = 4096
