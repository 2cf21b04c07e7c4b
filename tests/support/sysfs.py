"""Small sysfs trees, made up for a test."""

from ipaddress import IPv6Address


def write_tree(folder, files):
    """A value of None makes a file that fails to read, as the kernel's do with EINVAL."""
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.mkdir() if text is None else path.write_text(f"{text}\n")
    return folder


def write_device(root, name, gids=((1, "::ffff:10.0.0.1", "RoCE v2"),), **more):
    files = {
        "node_guid": "0011:2233:4455:6677",
        "fw_ver": "1.0",
        "ports/1/state": "4: ACTIVE",
        "ports/1/phys_state": "5: LinkUp",
        "ports/1/link_layer": "Ethernet",
        "ports/1/rate": "100 Gb/sec (4X EDR)",
    }
    for index, address, kind in gids:
        files[f"ports/1/gids/{index}"] = address and IPv6Address(address).exploded
        files[f"ports/1/gid_attrs/types/{index}"] = kind
    return write_tree(root / "class/infiniband" / name, files | more)
