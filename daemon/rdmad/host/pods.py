"""The names of this node's pods."""

from pathlib import Path

from rdmad.host import sysfs

# The kubelet makes NAMESPACE_NAME_UID here before it starts a pod's first container.
LOG_FOLDER = Path("/var/log/pods")


def pod_names() -> dict[str, str]:
    """NAMESPACE/NAME by uid. Neither of those can hold an underscore."""
    parts = (name.split("_") for name in sysfs.names_in(LOG_FOLDER))
    return {each[2]: f"{each[0]}/{each[1]}" for each in parts if len(each) == 3}
