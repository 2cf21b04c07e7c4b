"""Bounded queues in front of those who subscribe to management datagrams."""
