"""The rules of explaining: causes with their fixes, and checks of a node. Nothing here does I/O or reads a clock."""
