"""The simulated provider: real bytes between the processes of one host, under a driver profile's rules.

It has no thread of its own. Its "adapter" works while the process takes events from a completion channel.
"""
