"""The asyncio library: drives a core with a socket, timers, a grant and a queue pair."""
