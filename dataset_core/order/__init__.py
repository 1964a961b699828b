"""The order of rows, worked out from block counts alone. Nothing here reads data, waits or tells time."""
