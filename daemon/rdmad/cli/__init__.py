"""rdmactl."""
