"""The config file, which the daemon, rdmad-root and rdmactl each read for themselves."""
