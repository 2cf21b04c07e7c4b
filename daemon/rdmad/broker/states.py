"""The life cycle of a booking: its states, and what moves it between them.

A booking that waits for a setup slot stays in the state that it had, so a retry changes nothing until it is answered.
"""

from enum import StrEnum, auto

from rdmad.protocol.connections import State as ShownState


class State(StrEnum):
    NEW = auto()  # Its first walk down the ladder has not ended.
    OFFERED = auto()
    ACTIVE = auto()
    INTERRUPTED = auto()  # It has no working QP, and is not on TCP either.
    ON_TCP = auto()
    SPARE = auto()  # Its QP is ready for a connection that may come.
    REPORTED = auto()  # A program under `rdmactl run` has made the QP itself. Nothing is ever done to it.
    CLOSED = auto()


class Change(StrEnum):
    OFFER = auto()
    ACTIVATE = auto()
    INTERRUPT = auto()
    FALL_BACK = auto()
    CLOSE = auto()


_ALWAYS = {Change.ACTIVATE: State.ACTIVE, Change.FALL_BACK: State.ON_TCP, Change.CLOSE: State.CLOSED}

# A change that is not listed for a state is a bug.
TRANSITIONS: dict[State, dict[Change, State]] = {
    State.NEW: {Change.OFFER: State.OFFERED, **_ALWAYS},
    State.OFFERED: {Change.INTERRUPT: State.INTERRUPTED, **_ALWAYS},
    State.ACTIVE: {Change.INTERRUPT: State.INTERRUPTED, **_ALWAYS},
    State.INTERRUPTED: {Change.OFFER: State.OFFERED, Change.INTERRUPT: State.INTERRUPTED, **_ALWAYS},
    State.ON_TCP: {Change.OFFER: State.OFFERED, Change.INTERRUPT: State.ON_TCP, **_ALWAYS},
    State.SPARE: {Change.OFFER: State.OFFERED, Change.CLOSE: State.CLOSED},
    State.REPORTED: {Change.CLOSE: State.CLOSED},
    State.CLOSED: {},
}

# Only these are stored, and can be acted on.
GRANT_STATES = frozenset({State.OFFERED, State.ACTIVE, State.INTERRUPTED, State.ON_TCP})

# The `state` that the fronts give. A booking in any other state is not listed.
SHOWN_AS: dict[State, ShownState] = {
    State.OFFERED: "offered",
    State.ACTIVE: "active",
    State.INTERRUPTED: "interrupted",
    State.ON_TCP: "active",
    State.REPORTED: "active",
}
