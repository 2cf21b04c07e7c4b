"""How long to wait before trying again."""

from random import Random


def full_jitter_seconds(failures: int, first_seconds: float, longest_seconds: float, random: Random) -> float:
    """Anywhere below a ceiling that doubles with each failure, so that those who failed together return apart."""
    return random.uniform(0, min(longest_seconds, first_seconds * (1 << min(failures, 32))))
