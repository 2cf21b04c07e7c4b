"""`rdmactl doctor` and `health`: the daemon's findings, or with no daemon the same checks, made here."""
