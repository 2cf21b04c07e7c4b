#include "regions.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "context.h"
#include "daemon.h"
#include "real.h"
#include "tell.h"

#define HAS_ADDRESS 2 // IBV_REG_MR_MASK_ADDR
#define KERNEL_SIGSET_BYTES 8
// No host has more, so the kernel will refuse it, and it must not overflow our sums meanwhile.
#define MAX_PINNED_BYTES (UINT64_C(1) << 50)

struct region {
	struct object object;
	struct booked_region booked;
};

struct attempt {
	struct context *context; // NULL if it is not ours to count.
	const void *address;
	uint64_t bytes, host_bytes;
};

// The start of struct ibv_mr_init_attr, which older headers lack.
struct extended_request {
	size_t length;
	int access;
	uint64_t comp_mask, iova;
	void *addr;
};

// libibverbs implements its older calls by the newest, which leads here a second time.
static _Thread_local bool is_registering;

static void forget(struct object *object)
{
	accounting_remove_region(((struct region *)object)->booked);
	object_remove(object);
	free(object);
}

static uint64_t pinned_bytes(size_t length, unsigned int access)
{
	return access & IBV_ACCESS_ON_DEMAND || length > MAX_PINNED_BYTES ? 0 : length;
}

// A GPU's memory has addresses that the CPU cannot read. This call reads one, and then fails for its first argument.
static uint64_t host_bytes(const void *address, uint64_t bytes)
{
	int saved_errno = errno;
	uintptr_t aligned = (uintptr_t)address / KERNEL_SIGSET_BYTES * KERNEL_SIGSET_BYTES;
	bool is_unreadable =
		bytes && syscall(SYS_rt_sigprocmask, -1, aligned, NULL, KERNEL_SIGSET_BYTES) && errno == EFAULT;

	errno = saved_errno;
	return is_unreadable ? 0 : bytes;
}

static bool is_allowed(struct device *device, uint64_t bytes)
{
	int saved_errno = errno;
	bool is_leased = daemon_lease((struct amount){0, bytes}, false);

	if (!is_leased)
		tell_failure((struct failure){"ibv_reg_mr", device, ENOMEM, .size_bytes = bytes, .met_quota = true});
	errno = is_leased ? saved_errno : ENOMEM;
	return is_leased;
}

static bool begin(struct attempt *attempt, const struct ibv_pd *pd, const void *address, uint64_t bytes)
{
	*attempt = (struct attempt){is_registering ? NULL : context_of(pd->context), address, bytes, 0};
	if (!attempt->context)
		return true;
	attempt->host_bytes = host_bytes(address, bytes);
	is_registering = is_allowed(attempt->context->device, attempt->host_bytes);
	return is_registering;
}

static struct ibv_mr *finish(const struct attempt *attempt, struct ibv_mr *mr)
{
	struct context *context = attempt->context;
	int saved_errno = errno;

	if (!context)
		return mr;
	is_registering = false;
	struct region *region = mr ? malloc(sizeof(*region)) : NULL;

	if (region)
		region->object = (struct object){KIND_REGION, .forget = forget};
	if (region && object_add(&region->object, mr, context->family)) {
		region->booked = accounting_add_region(context->device, attempt->host_bytes);
	} else {
		free(region);
		accounting_give_back((struct amount){0, attempt->host_bytes});
	}
	if (!mr)
		tell_failure((struct failure){"ibv_reg_mr", context->device, saved_errno, .size_bytes = attempt->bytes,
					      attempt->address});
	errno = saved_errno;
	return mr;
}

struct ibv_mr *register_uncounted(struct ibv_pd *pd, void *address, size_t bytes)
{
	is_registering = true;
	struct ibv_mr *mr = real(pd->context)->ibv_reg_mr(pd, address, bytes, 0);

	is_registering = false;
	return mr;
}

EXPORTED struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	struct attempt attempt;

	if (!begin(&attempt, pd, addr, pinned_bytes(length, (unsigned int)access)))
		return NULL;
	return finish(&attempt, real(pd->context)->ibv_reg_mr(pd, addr, length, access));
}

EXPORTED struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, int access)
{
	struct attempt attempt;

	if (!begin(&attempt, pd, addr, pinned_bytes(length, (unsigned int)access)))
		return NULL;
	return finish(&attempt, real(pd->context)->ibv_reg_mr_iova(pd, addr, length, iova, access));
}

EXPORTED struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
					 unsigned int access)
{
	struct attempt attempt;

	if (!begin(&attempt, pd, addr, pinned_bytes(length, access)))
		return NULL;
	return finish(&attempt, real(pd->context)->ibv_reg_mr_iova2(pd, addr, length, iova, access));
}

// A program may have found one of our calls by its name, where its libibverbs has none.
static bool is_there(bool has_call)
{
	if (!has_call)
		errno = EOPNOTSUPP;
	return has_call;
}

// That is a GPU's memory, and none of the host's.
EXPORTED struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd,
					  int access)
{
	struct attempt attempt;

	if (!is_there(real(pd->context)->ibv_reg_dmabuf_mr) || !begin(&attempt, pd, NULL, 0))
		return NULL;
	return finish(&attempt, real(pd->context)->ibv_reg_dmabuf_mr(pd, offset, length, iova, fd, access));
}

EXPORTED struct ibv_mr *ibv_reg_mr_ex(struct ibv_pd *pd, struct ibv_mr_init_attr *mr_init_attr)
{
	const struct extended_request *wanted = (const void *)mr_init_attr;
	const void *address = wanted->comp_mask & HAS_ADDRESS ? wanted->addr : NULL; // Else it is a dma-buf.
	struct attempt attempt;

	if (!is_there(real(pd->context)->ibv_reg_mr_ex) ||
	    !begin(&attempt, pd, address, address ? pinned_bytes(wanted->length, (unsigned int)wanted->access) : 0))
		return NULL;
	return finish(&attempt, real(pd->context)->ibv_reg_mr_ex(pd, mr_init_attr));
}

EXPORTED struct ibv_mr *ibv_reg_buf_mr(struct ibv_pd *pd, struct ibv_buf *buf, void *addr, size_t length, int access)
{
	struct attempt attempt;

	if (!is_there(real(pd->context)->ibv_reg_buf_mr) ||
	    !begin(&attempt, pd, addr, pinned_bytes(length, (unsigned int)access)))
		return NULL;
	return finish(&attempt, real(pd->context)->ibv_reg_buf_mr(pd, buf, addr, length, access));
}

EXPORTED int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr, size_t length, int access)
{
	struct region *region = flags & IBV_REREG_MR_CHANGE_TRANSLATION ? object_find(mr, KIND_REGION) : NULL;

	if (!region || !region->booked.bytes)
		return real(mr->context)->ibv_rereg_mr(mr, flags, pd, addr, length, access);
	// The kernel pins the new pages before it lets go of the old.
	struct booked_region before = region->booked;
	uint64_t bytes = host_bytes(addr, pinned_bytes(length, 0));

	if (!is_allowed(before.device, bytes))
		return IBV_REREG_MR_ERR_INPUT;
	int result = real(mr->context)->ibv_rereg_mr(mr, flags, pd, addr, length, access);

	if (result == 0 || result == IBV_REREG_MR_ERR_DO_FORK_OLD) {
		region->booked = accounting_add_region(before.device, bytes);
		accounting_remove_region(before);
	} else {
		accounting_give_back((struct amount){0, bytes});
		tell_failure((struct failure){"ibv_reg_mr", before.device, errno, .size_bytes = bytes, addr});
	}
	return result;
}

EXPORTED int ibv_dereg_mr(struct ibv_mr *mr)
{
	struct object *region = object_find(mr, KIND_REGION);

	if (!region)
		return real(mr->context)->ibv_dereg_mr(mr);
	object_set_hidden(region, true);
	return object_after_freeing(region, real(mr->context)->ibv_dereg_mr(mr));
}
