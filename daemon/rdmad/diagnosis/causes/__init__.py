"""Every cause, with its words, its fix, and the rule that finds it. `classifier.py` has the catalogue."""
