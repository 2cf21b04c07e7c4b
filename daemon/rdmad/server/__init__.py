"""The daemon: start-up, and the varlink and HTTP fronts over the operations."""
