"""The checks of a node. Each file has one, named CHECK, and the runner finds it by that."""
