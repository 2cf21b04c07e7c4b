"""The device pool: real and simulated devices behind one interface."""
