import errno
import fcntl
import os

import pytest

from rdmad.host import linux


@pytest.mark.skipif(not hasattr(os, "MFD_HUGE_2MB"), reason="this Python was built without them")
def test_the_constants_are_pythons_own():
    ours = {name: value for name, value in vars(linux).items() if name.startswith(("MFD_", "F_"))}
    assert len(ours) == 8
    assert ours == {name: getattr(os if name.startswith("MFD_") else fcntl, name) for name in ours}


def test_a_failure_carries_its_errno():
    with pytest.raises(ProcessLookupError):
        linux.pidfd_open((1 << 22) + 1)  # Above the highest pid_max.
    with pytest.raises(OSError) as raised:
        linux.memfd_create(b"x" * 1000, 0)
    assert raised.value.errno == errno.EINVAL
