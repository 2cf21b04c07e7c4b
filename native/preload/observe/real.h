// The calls that this library replaces, and the real ones behind them.
//
// A process may hold several copies of libibverbs, since Python wheels bring their own under other names, and an
// object of one copy means nothing to another. So each call goes to the copy that made its device. No copy is ever
// loaded from here.
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define EXPORTED __attribute__((visibility("default")))

// Older headers lack these, and not every host has mlx5dv.h.
struct ibv_mr_init_attr;
struct ibv_buf;
struct mlx5dv_obj;
struct mlx5dv_context_attr;
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access);
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access);
struct ibv_mr *ibv_reg_mr_ex(struct ibv_pd *pd, struct ibv_mr_init_attr *mr_init_attr);
struct ibv_mr *ibv_reg_buf_mr(struct ibv_pd *pd, struct ibv_buf *buf, void *addr, size_t length, int access);
struct ibv_context *mlx5dv_open_device(struct ibv_device *device, struct mlx5dv_context_attr *attr);
int mlx5dv_init_obj(struct mlx5dv_obj *obj, uint64_t obj_type);
bool mlx5dv_is_supported(struct ibv_device *device);

#define REPLACED_CALLS(EACH)                         \
	EACH(ibv_create_comp_channel, "IBVERBS_1.0") \
	EACH(ibv_open_device, "IBVERBS_1.1")         \
	EACH(ibv_close_device, "IBVERBS_1.1")        \
	EACH(ibv_alloc_pd, "IBVERBS_1.1")            \
	EACH(ibv_dealloc_pd, "IBVERBS_1.1")          \
	EACH(ibv_create_srq, "IBVERBS_1.1")          \
	EACH(ibv_get_async_event, "IBVERBS_1.1")     \
	EACH(ibv_create_cq, "IBVERBS_1.1")           \
	EACH(ibv_resize_cq, "IBVERBS_1.1")           \
	EACH(ibv_destroy_cq, "IBVERBS_1.1")          \
	EACH(ibv_create_qp, "IBVERBS_1.1")           \
	EACH(ibv_modify_qp, "IBVERBS_1.1")           \
	EACH(ibv_query_qp, "IBVERBS_1.1")            \
	EACH(ibv_destroy_qp, "IBVERBS_1.1")          \
	EACH(ibv_reg_mr, "IBVERBS_1.1")              \
	EACH(ibv_rereg_mr, "IBVERBS_1.1")            \
	EACH(ibv_dereg_mr, "IBVERBS_1.1")            \
	EACH(ibv_reg_mr_iova, "IBVERBS_1.7")         \
	EACH(ibv_reg_mr_iova2, "IBVERBS_1.8")        \
	EACH(ibv_reg_dmabuf_mr, "IBVERBS_1.12")      \
	EACH(ibv_reg_mr_ex, "IBVERBS_1.15")          \
	EACH(ibv_reg_buf_mr, "IBVERBS_1.17")         \
	EACH(mlx5dv_init_obj, "MLX5_1.2")            \
	EACH(mlx5dv_open_device, "MLX5_1.7")

#define ALL_CALLS(EACH)                           \
	REPLACED_CALLS(EACH)                      \
	EACH(ibv_get_device_list, "IBVERBS_1.1")  \
	EACH(ibv_free_device_list, "IBVERBS_1.1") \
	EACH(ibv_query_device, "IBVERBS_1.1")     \
	EACH(mlx5dv_is_supported, "MLX5_1.8")

// One copy of a library. A call that it is too old to have is NULL.
struct real_calls {
#define MEMBER(name, version) __typeof__(name) *(name);
	ALL_CALLS(MEMBER)
#undef MEMBER
};

// Each leaves errno alone. With no such library in the process, all of its calls are NULL.
const struct real_calls *real(const struct ibv_context *context);
// For a device that is being opened, which may lie where one that has gone did.
const struct real_calls *real_of_device(struct ibv_device *device);
// The device may be NULL.
const struct real_calls *real_mlx5(struct ibv_device *device);

typedef void *dlvsym_call(void *handle, const char *name, const char *version);
dlvsym_call *real_dlvsym(void);
