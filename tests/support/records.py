"""Records of the BPF program: those that capture.py took in the guest, and the same with parts changed."""

import gzip
from pathlib import Path

from rdmad.root import records

DATA = Path(__file__).parents[1] / "data"


def ring_of(version):
    return gzip.decompress((DATA / f"records-of-libibverbs-{version}.gz").read_bytes())


def captured(version, *, notes=False):
    return [each for each in records.split(ring_of(version)) if (len(each) == records.NOTE.size) == notes]


def trace_of(data):
    return records.Records(lambda number: "rxe0").trace_of(data, 0)


def changed(data, levels=(), **fields):
    """Each level is a hierarchy, a depth, its owner's uid and its name."""
    record = records.Record(*records.RECORD.unpack_from(data))._replace(**fields)
    path = (records.LEVEL.pack(hierarchy, depth, uid, 0o40755, name.encode()) for hierarchy, depth, uid, name in levels)
    return records.RECORD.pack(*record) + b"".join(path)
