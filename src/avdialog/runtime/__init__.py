"""Everything that changes how torch runs: devices, precision, processes and CPU speed-ups."""
