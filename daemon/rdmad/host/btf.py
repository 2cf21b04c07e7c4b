"""Where the running kernel keeps its structs' members, from its BTF. See Documentation/bpf/btf.rst in its source."""

import struct
from pathlib import Path

KERNEL_BTF = Path("/sys/kernel/btf/vmlinux")

_HEADER = struct.Struct("=HBBIIIII")
_STRUCT, _UNION, _ENUM = 4, 5, 6
# A type has three words, and then by its kind these more: once, and for each of its members.
_MORE_WORDS = {
    1: (1, 0),
    3: (3, 0),
    4: (0, 3),
    5: (0, 3),
    6: (0, 2),
    13: (0, 2),
    14: (1, 0),
    15: (0, 3),
    17: (1, 0),
    19: (0, 3),
}


class Btf:
    """A name that it does not have is a KeyError."""

    def __init__(self, data: bytes) -> None:
        _, _, _, start, types_at, types_bytes, names_at, _ = _HEADER.unpack_from(data)
        self._words = words = memoryview(data)[start + types_at : start + types_at + types_bytes].cast("I")
        self._names = data[start + names_at :]
        self._starts = [-1]  # Of each type, by its id.
        at = 0
        while at < len(words):
            self._starts.append(at)
            once, each = _MORE_WORDS.get(words[at + 1] >> 24 & 0x1F, (0, 0))
            at += 3 + once + each * (words[at + 1] & 0xFFFF)
        self._by_name = {self._name(words[at]): at for at in self._starts[:0:-1] if self._kind(at) in (_STRUCT, _ENUM)}

    def _kind(self, at: int) -> int:
        return self._words[at + 1] >> 24 & 0x1F

    def _name(self, offset: int) -> str:
        return self._names[offset : self._names.index(0, offset)].decode()

    def _members(self, at: int) -> dict[str, int]:
        """A struct's with their offsets in bytes, or an enum's with their values."""
        words, count = self._words, self._words[at + 1] & 0xFFFF
        if self._kind(at) == _ENUM:
            return {self._name(words[each]): words[each + 1] for each in range(at + 3, at + 3 + 2 * count, 2)}
        members = {}
        for each in range(at + 3, at + 3 + 3 * count, 3):
            offset_bytes, inner = (words[each + 2] & 0xFFFFFF) // 8, self._starts[words[each + 1]]
            if words[each]:
                members[self._name(words[each])] = offset_bytes
            elif self._kind(inner) in (_STRUCT, _UNION):
                members |= {name: offset_bytes + more for name, more in self._members(inner).items()}
        return members

    def number(self, type_name: str, member: str) -> int:
        return self._members(self._by_name[type_name])[member]
