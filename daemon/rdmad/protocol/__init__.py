"""What the daemon and its clients share: models, reasons and errors."""
