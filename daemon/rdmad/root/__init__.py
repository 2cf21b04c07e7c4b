"""`rdmad-root`: the few things that need privilege, kept out of the daemon."""
