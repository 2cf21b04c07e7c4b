"""A QP of pyverbs' that is connected to itself writes numbered pieces, and checks them."""

import os

from pyverbs import enums
from pyverbs.addr import AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, SendWR

PIECES, PIECE_BYTES = 100, 512
SIZE_BYTES = PIECES * PIECE_BYTES
ACCESS = enums.IBV_ACCESS_LOCAL_WRITE | enums.IBV_ACCESS_REMOTE_WRITE

context = Context(name="rxe0")
pd, cq = PD(context), CQ(context, PIECES)
source, target = MR(pd, SIZE_BYTES, ACCESS), MR(pd, SIZE_BYTES, ACCESS)
source.write(data := os.urandom(SIZE_BYTES), SIZE_BYTES)
qp = QP(pd, QPInitAttr(qp_type=enums.IBV_QPT_RC, scq=cq, rcq=cq, cap=QPCap(max_send_wr=PIECES)))
attributes = QPAttr()
attributes.ah_attr = AHAttr(is_global=1, gr=GlobalRoute(dgid=context.query_gid(1, 1), sgid_index=1))
attributes.dest_qp_num, attributes.qp_access_flags, attributes.path_mtu = qp.qp_num, ACCESS, enums.IBV_MTU_1024
qp.to_rts(attributes)
for offset in range(0, SIZE_BYTES, PIECE_BYTES):
    piece = SGE(source.buf + offset, PIECE_BYTES, source.lkey)
    request = SendWR(wr_id=offset, opcode=enums.IBV_WR_RDMA_WRITE, num_sge=1, sg=[piece])
    request.set_wr_rdma(target.rkey, target.buf + offset)
    qp.post_send(request)
completions = []
while len(completions) < PIECES:
    completions += [(each.wr_id, each.status) for each in cq.poll(PIECES)[1]]
assert completions == [(offset, 0) for offset in range(0, SIZE_BYTES, PIECE_BYTES)]
assert target.read(SIZE_BYTES, 0) == data
print("checked")
