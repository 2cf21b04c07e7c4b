"""The library's dealings with the daemon: calls, events, grants, and what the books say that it holds."""
