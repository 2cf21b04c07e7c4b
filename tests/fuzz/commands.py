"""A uverbs command, which any process can fill with what it likes, on its way from the kernel to a cause."""

import struct

from rdmad.diagnosis.causes.cause import Failure
from rdmad.diagnosis.classifier import classify, detail_of
from rdmad.protocol.traces import Trace
from rdmad.root import records
from tests.support.records import captured, changed, trace_of

_RECORDS = [records.Record(*records.RECORD.unpack_from(each)) for each in captured(65)]
_COMMAND = struct.Struct("".join(f"{len(part)}s" for part in _RECORDS[0][-4:-1]))
_OUT_OF_MEMORY = changed(captured(65)[0], key=records.KEY.pack(1000, 12, 0, 7, 1))

SEEDS = [(each.header + each.attributes + each.payloads).rstrip(b"\0") for each in _RECORDS]


async def record(data):
    header, attributes, payloads = _COMMAND.unpack_from(data.ljust(_COMMAND.size, b"\0"))
    sent = trace_of(changed(_OUT_OF_MEMORY, header=header, attributes=attributes, payloads=payloads))
    trace = Trace.model_validate_json(sent.model_dump_json())
    if found := classify(Failure(trace)):
        assert detail_of(trace, found).isprintable()
