"""What a caller may do and see on a host that users share."""

from enum import IntEnum, auto
from typing import NamedTuple

from rdmad.protocol.usage import Shown


class Standing(IntEnum):
    STRANGER = auto()  # Over HTTP from another host, with no token.
    USER = auto()
    MEMBER = auto()  # Of the socket's group.
    ADMINISTRATOR = auto()


class Rights(NamedTuple):
    standing: Standing
    uid: int | None = None

    @property
    def sees_all(self) -> bool:
        return self.standing >= Standing.MEMBER

    @property
    def shown(self) -> Shown:
        return "all" if self.sees_all else "own" if self.standing is Standing.USER else "node"

    def may_see(self, uid: int | None) -> bool:
        """Something of this user's. What is nobody's, such as a holder over HTTP, is for those who see all."""
        return self.sees_all or (uid is not None and uid == self.uid)


ALL_RIGHTS = Rights(Standing.ADMINISTRATOR)
