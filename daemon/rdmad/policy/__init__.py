"""The rules and the books. Nothing here does I/O or reads a clock."""
