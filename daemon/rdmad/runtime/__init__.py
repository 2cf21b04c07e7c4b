"""What the daemon and the library both need of the event loop and the process."""
