"""Signs that the fabric is holding traffic back."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check, some_of
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot

# Some marking is how congestion control works, so only a great deal is a finding. These figures are rdmad's own,
# but for that of retransmits, which is NVSentinel's for roce_slow_restart.
MOST_MARKS_PER_SECOND = 1000
MOST_RETRANSMITS_PER_SECOND = 10
MOST_WAITS_PER_WORD_SENT = 0.1
MIN_WAITS_PER_SECOND = 100_000

_MARKS = (
    *("rp_cnp_handled", "np_cnp_sent", "np_ecn_marked_roce_packets"),  # mlx5
    *("rx_cnp_pkts", "tx_cnp_pkts", "rx_ecn_marked_pkts"),  # bnxt_re
    *("cnpHandled", "cnpSent", "RxECNMrkd"),  # irdma
    *("rx_cnp_pkt", "tx_cnp_pkt"),  # hns
    *("received_cnps", "sent_cnps", "received_ecns"),  # mana
    *("DcRcvFcn", "DcRcvBcn"),  # hfi1
)
_RETRANSMITS = (
    *("roce_adp_retrans", "roce_slow_restart", "packet_seq_err", "local_ack_timeout_err"),  # mlx5
    *("to_retransmits", "seq_err_naks_rcvd", "tcpRetransSegs", "RcResend"),  # bnxt_re, irdma, hfi1
    *("sq_num_oos", "sq_num_to", "rcvd_seq_err", "requester_timeout", "requester_oos_nak"),  # mlx4, rxe, mana
)
_MOST = dict.fromkeys(_MARKS, MOST_MARKS_PER_SECOND) | dict.fromkeys(_RETRANSMITS, MOST_RETRANSMITS_PER_SECOND)


def _rule(node: Snapshot) -> Iterator[Finding]:
    for subject, counted in node.counters.items():
        waits = max(MIN_WAITS_PER_SECOND, MOST_WAITS_PER_WORD_SENT * counted.per_second("port_xmit_data"))
        signs = [
            f"{name} {counted.per_second(name):,.0f}"
            for name in counted.recently
            if (most := waits if name == "port_xmit_wait" else _MOST.get(name)) and counted.per_second(name) > most
        ]
        if signs:
            text = f"Traffic is being held back. In each second of late: {some_of(signs)}."
            fix = (
                "Look for an oversubscribed or slow link on the way, and on RoCE at the switches' ECN and PFC settings."
            )
            yield Finding("congested", "warning", subject, text, fix)


CHECK = Check("congestion", ("congested",), _rule)
