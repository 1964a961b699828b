"""Limits on what a client may ask of the servers. docs/security.md lists them."""

MIB = 1 << 20

PLAN_BYTES = 768 * MIB
PACKAGE_DATA_BYTES = 64 * MIB  # of files that travel with the user's modules unasked
PACKAGE_FILES = 10_000  # that are looked at in one package or folder
MESSAGE_BYTES = PLAN_BYTES + 256 * MIB
LENT_BYTES = 4 * MIB  # a smaller block is copied, since each one that a trainer keeps takes up a connection
ROW_BYTES = 512 * MIB
FETCH_REQUEST_BYTES = 64 * MIB
GATHER_PAYLOAD_BYTES = MIB
VARIABLE_BYTES = 128 * 1024  # of one entry of `env`, as Linux has it
TOKEN_BYTES = 1024
OPEN_JOBS = 1024
OPEN_CALLS = 8192
DATA_CONNECTIONS = 4096
