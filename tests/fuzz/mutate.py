"""JSON is parsed in compiled code, which guides the fuzzer nowhere, so most changes of bytes only break the syntax."""

import json

ODD_VALUES = [
    *(None, True, False, 0, 1, 2, -1, 0.5, 1e308, float("nan"), float("inf")),
    *((1 << bits) - less for bits in (6, 8, 16, 21, 24, 31, 32, 63, 64, 200) for less in (0, 1)),
    *("", "\0", "\n", "\ud800", "é" * 128, "x" * 401, "../x", "::", "fe80::1%\n", "0.0.0.0", "::ffff:127.0.0.1"),
    *([], {}, [[]], [None], [{}]),
]


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def mutate_json(data, separator, seeds, random):
    """Inserts a message, or changes one value. Raises ValueError if it picks a message that is not JSON."""
    messages = data.split(separator)
    at = random.randrange(len(messages))
    donor = random.choice(random.choice(seeds).split(separator))
    if random.random() < 0.25:
        messages.insert(at + 1, donor)
        return separator.join(messages)
    message = json.loads(messages[at])
    places, spare = list(_places(message)), list(_places(json.loads(donor)))
    if not places or not spare:
        raise ValueError("there is no value to change")
    (parent, key), (other, other_key) = random.choice(places), random.choice(spare)
    if random.random() < 0.7:
        parent[key] = random.choice(ODD_VALUES)
    else:
        parent[random.choice([key, str(other_key)]) if isinstance(parent, dict) else key] = other[other_key]
    messages[at] = json.dumps(message, separators=(",", ":")).encode()
    return separator.join(messages)
