"""The part of libibverbs' ABI that rdmad uses. A test compares every size, offset and constant with the headers.

Fields named `_skipN` stand for members that are never touched. Of the structs that the library allocates, only the
leading members are declared. ibv_port_attr grows with each rdma-core release, so ours is longer than any.
"""

import functools
import struct
from typing import Any

import cffi

DECLARATIONS = """
enum {
    IBV_QPT_RC = 2, IBV_MW_TYPE_2 = 2, IBV_FORK_UNNEEDED = 2,
    IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6,
    IBV_WR_RDMA_WRITE = 0, IBV_WR_SEND = 2, IBV_WR_RDMA_READ = 4, IBV_WR_LOCAL_INV = 7, IBV_WR_BIND_MW = 8,
    IBV_SEND_SIGNALED = 2, IBV_SEND_INLINE = 8,
    IBV_DEVICE_MEM_WINDOW_TYPE_2A = 0x800000, IBV_DEVICE_MEM_WINDOW_TYPE_2B = 0x1000000,
    IBV_QP_STATE = 0x1, IBV_QP_ACCESS_FLAGS = 0x8, IBV_QP_PKEY_INDEX = 0x10, IBV_QP_PORT = 0x20, IBV_QP_AV = 0x80,
    IBV_QP_PATH_MTU = 0x100, IBV_QP_TIMEOUT = 0x200, IBV_QP_RETRY_CNT = 0x400, IBV_QP_RNR_RETRY = 0x800,
    IBV_QP_RQ_PSN = 0x1000, IBV_QP_MAX_QP_RD_ATOMIC = 0x2000, IBV_QP_MIN_RNR_TIMER = 0x8000, IBV_QP_SQ_PSN = 0x10000,
    IBV_QP_MAX_DEST_RD_ATOMIC = 0x20000, IBV_QP_DEST_QPN = 0x100000, IBV_QPF_GRH_REQUIRED = 1,
    IBV_LINK_LAYER_ETHERNET = 2
};
struct ibv_sge { uint64_t addr; uint32_t length; uint32_t lkey; };
struct ibv_mr { void *context; void *pd; void *addr; size_t length; uint32_t handle; uint32_t lkey; uint32_t rkey; };
struct ibv_mw { void *context; void *pd; uint32_t rkey; uint32_t handle; int type; };
struct ibv_mw_bind_info { struct ibv_mr *mr; uint64_t addr; uint64_t length; unsigned int mw_access_flags; };
struct ibv_recv_wr { uint64_t wr_id; struct ibv_recv_wr *next; struct ibv_sge *sg_list; int num_sge; };
struct ibv_send_wr {
    uint64_t wr_id; struct ibv_send_wr *next; struct ibv_sge *sg_list; int num_sge; int opcode;
    unsigned int send_flags; uint32_t invalidate_rkey;
    union { struct { uint64_t remote_addr; uint32_t rkey; } rdma; uint64_t _skip0[4]; } wr;
    uint32_t _skip1;
    struct { struct ibv_mw *mw; uint32_t rkey; struct ibv_mw_bind_info bind_info; } bind_mw;
};
struct ibv_wc { uint64_t wr_id; int status; int opcode; uint32_t vendor_err; uint32_t byte_len; uint32_t _skip0[6]; };
struct ibv_comp_channel { void *context; int fd; };
struct ibv_cq { void *context; };
struct ibv_qp { void *_skip0[6]; uint32_t handle; uint32_t qp_num; };
struct ibv_context_ops {
    void *_skip0[7];
    struct ibv_mw *(*alloc_mw)(void *, int);
    void *bind_mw;
    int (*dealloc_mw)(struct ibv_mw *);
    void *_skip1;
    int (*poll_cq)(struct ibv_cq *, int, struct ibv_wc *);
    int (*req_notify_cq)(struct ibv_cq *, int);
    void *_skip2[12];
    int (*post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
    int (*post_recv)(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **);
    void *_skip3[5];
};
struct ibv_context { void *device; struct ibv_context_ops ops; int cmd_fd; int async_fd; int num_comp_vectors; };
struct ibv_device_attr {
    char fw_ver[64]; uint64_t _skip0[2]; uint64_t max_mr_size; uint64_t page_size_cap; uint32_t _skip1[3];
    int max_qp; int max_qp_wr; unsigned int device_cap_flags; int max_sge; int max_sge_rd; int max_cq; int max_cqe;
    int max_mr; int max_pd; int max_qp_rd_atom; int _skip2[2]; int max_qp_init_rd_atom; int _skip3[14];
    int max_srq_wr; int _skip4[2];
};
struct ibv_port_attr {
    int state; int max_mtu; int active_mtu; uint32_t _skip0[5]; uint16_t pkey_tbl_len; uint16_t lid;
    uint8_t _skip1[10]; uint8_t link_layer; uint8_t flags; uint8_t _skip2[16];
};
struct ibv_qp_cap {
    uint32_t max_send_wr; uint32_t max_recv_wr; uint32_t max_send_sge; uint32_t max_recv_sge; uint32_t max_inline_data;
};
struct ibv_qp_init_attr {
    void *qp_context; struct ibv_cq *send_cq; struct ibv_cq *recv_cq; void *srq; struct ibv_qp_cap cap;
    int qp_type; int sq_sig_all;
};
union ibv_gid { uint8_t raw[16]; uint64_t _skip0[2]; };
struct ibv_global_route {
    union ibv_gid dgid; uint32_t flow_label; uint8_t sgid_index; uint8_t hop_limit; uint8_t traffic_class;
};
struct ibv_ah_attr {
    struct ibv_global_route grh; uint16_t dlid; uint8_t sl; uint8_t src_path_bits; uint8_t static_rate;
    uint8_t is_global; uint8_t port_num;
};
struct ibv_qp_attr {
    int qp_state; int cur_qp_state; int path_mtu; int path_mig_state; uint32_t qkey; uint32_t rq_psn; uint32_t sq_psn;
    uint32_t dest_qp_num; unsigned int qp_access_flags; struct ibv_qp_cap cap; struct ibv_ah_attr ah_attr;
    struct ibv_ah_attr alt_ah_attr; uint16_t pkey_index; uint8_t _skip0[4]; uint8_t max_rd_atomic;
    uint8_t max_dest_rd_atomic; uint8_t min_rnr_timer; uint8_t port_num; uint8_t timeout; uint8_t retry_cnt;
    uint8_t rnr_retry; uint8_t _skip1[2]; uint32_t rate_limit;
};

int ibv_fork_init(void);
int ibv_is_fork_initialized(void);
void **ibv_get_device_list(int *);
void ibv_free_device_list(void **);
int ibv_get_device_index(void *);
struct ibv_context *ibv_open_device(void *);
int ibv_close_device(struct ibv_context *);
int ibv_query_device(struct ibv_context *, struct ibv_device_attr *);
int ibv_query_port(struct ibv_context *, uint8_t, struct ibv_port_attr *);
void *ibv_alloc_pd(struct ibv_context *);
int ibv_dealloc_pd(void *);
struct ibv_mr *ibv_reg_mr(void *, void *, size_t, int);
int ibv_dereg_mr(struct ibv_mr *);
struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *);
int ibv_destroy_comp_channel(struct ibv_comp_channel *);
struct ibv_cq *ibv_create_cq(struct ibv_context *, int, void *, struct ibv_comp_channel *, int);
int ibv_destroy_cq(struct ibv_cq *);
int ibv_get_cq_event(struct ibv_comp_channel *, struct ibv_cq **, void **);
void ibv_ack_cq_events(struct ibv_cq *, unsigned int);
struct ibv_qp *ibv_create_qp(void *, struct ibv_qp_init_attr *);
int ibv_modify_qp(struct ibv_qp *, struct ibv_qp_attr *, int);
int ibv_destroy_qp(struct ibv_qp *);
"""

ffi: Any = cffi.FFI()
ffi.cdef(DECLARATIONS)


# By name, its own functions are found. With None, those of a library that is preloaded in front of it come first.
library_name: str | None = "libibverbs.so.1"


@functools.cache
def library() -> Any:
    """Raises OSError where libibverbs is not installed."""
    return ffi.dlopen(library_name)


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def layout(struct_name: str, **codes: str) -> struct.Struct:
    """Packs or unpacks these members of a C struct in one call, which is far quicker than one at a time.

    A member of a member is written `outer__inner`.
    """
    text, end = "=", 0
    for member, code in codes.items():
        offset = ffi.offsetof(f"struct {struct_name}", *member.split("__"))
        text += f"{offset - end}x{code}"
        end = offset + struct.calcsize("=" + code)
    return struct.Struct(f"{text}{ffi.sizeof(f'struct {struct_name}') - end}x")
