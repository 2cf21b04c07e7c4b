"""Asks pyverbs for a QP of each inline size up to a bound. Prints what each got, or null if it failed.

It runs under the distribution's Python, and shares no code with rdmad.
"""

import json
import sys

from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.enums import IBV_QP_CAP, IBV_QPT_RC
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QP, QPCap, QPInitAttr


def granted(pd, cq, size_bytes):
    caps = QPCap(max_send_wr=1, max_recv_wr=1, max_inline_data=size_bytes)
    try:
        qp = QP(pd, QPInitAttr(qp_type=IBV_QPT_RC, scq=cq, rcq=cq, cap=caps))
    except PyverbsRDMAError:
        return None
    with qp:
        return qp.query(IBV_QP_CAP)[1].cap.max_inline_data


if __name__ == "__main__":
    with Context(name=sys.argv[1]) as context, PD(context) as pd, CQ(context, 2) as cq:
        print(json.dumps([granted(pd, cq, size_bytes) for size_bytes in range(int(sys.argv[2]) + 1)]))
