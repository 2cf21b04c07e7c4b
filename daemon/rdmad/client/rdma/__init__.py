"""The devices that this process has open: queue pairs, registrations and completions."""
