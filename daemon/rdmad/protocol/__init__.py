"""What the daemon and its clients share: models, reasons, errors and the varlink wire format."""
