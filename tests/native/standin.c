// A libibverbs with one adapter inside the process, so that the preload library can be tested with no kernel.
//
// RC QPs exchange sends, writes and reads at once, under one lock. With -DSOFTWARE it frees a send's slot unpolled and
// keeps a dead QP's completions, as Soft-RoCE does. It aborts if it is given another copy's object, or if a child frees
// its parent's. STANDIN_TIMEOUTS is how often a move to RTR times out first. It never takes a send whose data is
// NEVER_TAKEN.
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#undef ibv_reg_mr
#undef ibv_query_port

#ifndef SOFTWARE
#define SOFTWARE 0
#endif

enum { MAX_DEPTH = 32767, MAX_SGE = 4, MAX_INLINE = 512, MAX_QPS = 4096, MAX_EVENTS = 4096, NEVER_TAKEN = 0xdead };

struct request {
	struct ibv_send_wr wr;
	struct ibv_sge pieces[MAX_SGE];
	char data[];
};

// The running numbers of the requests that were posted, are done, and have had their slots freed.
struct ring {
	char *requests;
	size_t request_bytes;
	uint64_t depth, posted, done, freed;
};

struct qp {
	struct ibv_qp verbs;
	struct ibv_qp_init_attr made;
	struct ibv_qp_attr attr;
	struct ring sends, receives;
	pid_t maker;
};

struct entry {
	struct ibv_wc completion;
	uint64_t frees_up_to;
};

struct cq {
	struct ibv_cq verbs;
	struct entry *entries;
	int first, count, qps;
	bool is_armed;
};

struct channel {
	struct ibv_comp_channel verbs;
	struct ibv_cq *events[MAX_EVENTS];
	unsigned int put, taken;
};

struct region {
	struct ibv_mr verbs;
	pid_t maker;
};

// As in libibverbs, a pointer into the provider follows the device.
static struct {
	struct ibv_device device;
	const void *provider;
} only = {{.transport_type = IBV_TRANSPORT_IB, .name = "sim0", .dev_name = "absent"}, &only};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct qp *qps[MAX_QPS];
static uint32_t last_number;
static struct ibv_cq *overflowed;

static void require(bool condition)
{
	if (!condition)
		abort();
}

static void enter(const struct ibv_context *context)
{
	require(context->device == &only.device);
	pthread_mutex_lock(&lock);
}

static int leave(int result)
{
	pthread_mutex_unlock(&lock);
	return result;
}

static void *copy_of(const void *object, size_t size_bytes)
{
	void *copy = malloc(size_bytes);

	return copy ? memcpy(copy, object, size_bytes) : NULL;
}

#define NEW(type, ...) copy_of(&(struct type){__VA_ARGS__}, sizeof(struct type))

static void *fail_with(int error)
{
	errno = error;
	return NULL;
}

static struct qp *numbered(uint32_t number)
{
	return qps[number % MAX_QPS] && qps[number % MAX_QPS]->verbs.qp_num == number ? qps[number % MAX_QPS] : NULL;
}

static struct request *request_at(const struct ring *ring, uint64_t number)
{
	return (struct request *)(ring->requests + number % ring->depth * ring->request_bytes);
}

// Byte by byte, so that a sanitizer sees no more of it than it would of a device.
static uint32_t move(const struct ibv_sge *from, int from_count, const struct ibv_sge *to)
{
	uint32_t moved = 0, filled = 0;

	for (; from_count; from_count--, from++)
		for (uint32_t at = 0; at < from->length; at++, moved++) {
			// The tests give enough room.
			// NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult)
			for (; filled == to->length; to++)
				filled = 0;
			((volatile char *)to->addr)[filled++] = ((const char *)from->addr)[at];
		}
	return moved;
}

static void complete(struct ibv_cq *verbs, struct ibv_wc completion, uint64_t frees_up_to)
{
	struct cq *cq = (struct cq *)verbs;
	struct channel *channel = (struct channel *)verbs->channel;

	if (cq->count == verbs->cqe) {
		overflowed = verbs;
		eventfd_write(verbs->context->async_fd, 1);
		return;
	}
	cq->entries[(cq->first + cq->count++) % verbs->cqe] = (struct entry){completion, frees_up_to};
	if (cq->is_armed && channel) {
		channel->events[channel->put++ % MAX_EVENTS] = verbs;
		eventfd_write(channel->verbs.fd, 1);
	}
	cq->is_armed = false;
}

static void finish_send(struct qp *qp, enum ibv_wc_status status)
{
	static const enum ibv_wc_opcode opcodes[] = {IBV_WC_RDMA_WRITE, IBV_WC_RDMA_WRITE, IBV_WC_SEND, IBV_WC_SEND,
						     IBV_WC_RDMA_READ};
	const struct ibv_send_wr *wr = &request_at(&qp->sends, qp->sends.done++)->wr;

	if (status || qp->made.sq_sig_all || wr->send_flags & IBV_SEND_SIGNALED)
		complete(qp->verbs.send_cq,
			 (struct ibv_wc){wr->wr_id, status, opcodes[wr->opcode], .qp_num = qp->verbs.qp_num},
			 qp->sends.done);
}

static void finish_receive(struct qp *qp, struct ibv_wc completion)
{
	completion.wr_id = request_at(&qp->receives, qp->receives.done++)->wr.wr_id;
	completion.qp_num = qp->verbs.qp_num;
	complete(qp->verbs.recv_cq, completion, 0);
}

static void flush(struct qp *qp)
{
	qp->verbs.state = IBV_QPS_ERR;
	while (qp->sends.done < qp->sends.posted)
		finish_send(qp, IBV_WC_WR_FLUSH_ERR);
	while (qp->receives.done < qp->receives.posted)
		finish_receive(qp, (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR});
}

// False while the peer has no receive for it.
static bool carry_out(struct qp *qp, struct qp *peer)
{
	const struct request *request = request_at(&qp->sends, qp->sends.done);
	const struct ibv_send_wr *wr = &request->wr;
	bool is_send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;
	bool has_immediate = wr->opcode == IBV_WR_SEND_WITH_IMM || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	struct ibv_sge remote = {wr->wr.rdma.remote_addr, 0, 0};

	if ((is_send || has_immediate) && peer->receives.done == peer->receives.posted)
		return false;
	for (int at = 0; at < wr->num_sge; at++)
		remote.length += request->pieces[at].length;
	if (!is_send && remote.length && wr->wr.rdma.rkey != 1) {
		finish_send(qp, IBV_WC_REM_ACCESS_ERR);
		flush(peer);
		qp->verbs.state = IBV_QPS_ERR;
		return false;
	}
	if (wr->opcode == IBV_WR_RDMA_READ)
		move(&remote, 1, request->pieces);
	else
		move(request->pieces, wr->num_sge,
		     is_send ? request_at(&peer->receives, peer->receives.done)->pieces : &remote);
	if (is_send || has_immediate)
		finish_receive(peer, (struct ibv_wc){.opcode = is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
						     .byte_len = remote.length,
						     .imm_data = wr->imm_data,
						     .wc_flags = has_immediate ? IBV_WC_WITH_IMM : 0});
	finish_send(qp, IBV_WC_SUCCESS);
	return true;
}

static void work(struct qp *qp)
{
	struct qp *peer = qp ? numbered(qp->attr.dest_qp_num) : NULL;

	while (peer && qp->verbs.state == IBV_QPS_RTS && peer->verbs.state == IBV_QPS_RTS &&
	       qp->sends.done < qp->sends.posted && carry_out(qp, peer))
		continue;
	if (qp && qp->verbs.state == IBV_QPS_ERR)
		flush(qp);
}

static int take(struct qp *qp, struct ring *ring, const struct ibv_send_wr *wr)
{
	struct ibv_sge data = {0, qp->made.cap.max_inline_data, 0};
	uint32_t bytes = 0;

	if (wr->num_sge > MAX_SGE || wr->opcode > IBV_WR_RDMA_READ)
		return EINVAL;
	for (int at = 0; at < wr->num_sge; at++)
		bytes += wr->sg_list[at].length;
	if (wr->send_flags & IBV_SEND_INLINE && bytes > data.length)
		return EINVAL;
	if (ring->posted - (SOFTWARE || ring == &qp->receives ? ring->done : ring->freed) == ring->depth ||
	    wr->imm_data == NEVER_TAKEN)
		return ENOMEM;
	struct request *request = request_at(ring, ring->posted++);

	request->wr = *wr;
	for (int at = 0; at < wr->num_sge; at++)
		request->pieces[at] = wr->sg_list[at];
	if (wr->send_flags & IBV_SEND_INLINE) {
		data.addr = (uintptr_t)request->data;
		data.length = move(wr->sg_list, wr->num_sge, &data);
		request->pieces[0] = data;
		request->wr.num_sge = 1;
	}
	return 0;
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct qp *qp = (struct qp *)verbs;
	int error = 0;

	enter(verbs->context);
	for (; wr && !error; wr = wr->next) {
		error = take(qp, &qp->sends, wr);
		*bad = error ? wr : *bad;
	}
	work(qp);
	return leave(error);
}

static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct qp *qp = (struct qp *)verbs;
	int error = 0;

	enter(verbs->context);
	for (; wr && !error; wr = wr->next) {
		error = take(qp, &qp->receives, &(struct ibv_send_wr){wr->wr_id, NULL, wr->sg_list, wr->num_sge});
		*bad = error ? wr : *bad;
	}
	work(numbered(qp->attr.dest_qp_num));
	work(qp);
	return leave(error);
}

static int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *completions)
{
	struct cq *cq = (struct cq *)verbs;
	int count = 0;

	enter(verbs->context);
	for (; count < most && cq->count; cq->count--, cq->first = (cq->first + 1) % verbs->cqe) {
		const struct entry *entry = &cq->entries[cq->first];
		struct qp *qp = numbered(entry->completion.qp_num);

		completions[count++] = entry->completion;
		if (qp)
			qp->sends.freed = MAX(qp->sends.freed, entry->frees_up_to);
	}
	return leave(count);
}

static int arm(struct ibv_cq *cq, int solicited_only)
{
	(void)solicited_only;
	enter(cq->context);
	((struct cq *)cq)->is_armed = true;
	return leave(0);
}

// Leaves out the completions of the QP with this number.
static void rebuild(struct cq *cq, int size, uint32_t purged)
{
	struct entry *entries = calloc(size, sizeof(*entries));
	int count = 0;

	require(entries);
	for (int at = 0; at < cq->count; at++)
		if (cq->entries[(cq->first + at) % cq->verbs.cqe].completion.qp_num != purged)
			entries[count++] = cq->entries[(cq->first + at) % cq->verbs.cqe];
	free(cq->entries);
	*cq = (struct cq){cq->verbs, entries, 0, count, cq->qps, cq->is_armed};
	cq->verbs.cqe = size;
}

static void clear(struct qp *qp)
{
	qp->sends.done = qp->sends.freed = qp->sends.posted;
	qp->receives.done = qp->receives.posted;
	for (int at = 0; !SOFTWARE && at < 2; at++) {
		struct ibv_cq *cq = at ? qp->verbs.send_cq : qp->verbs.recv_cq;

		rebuild((struct cq *)cq, cq->cqe, qp->verbs.qp_num);
	}
}

static bool make_ring(struct ring *ring, uint32_t depth, uint32_t inline_bytes)
{
	*ring = (struct ring){NULL, sizeof(struct request) + roundup(inline_bytes, 8), MAX(depth, 1)};
	void *requests = mmap(NULL, ring->depth * ring->request_bytes, PROT_READ | PROT_WRITE,
			      MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	ring->requests = requests == MAP_FAILED ? NULL : requests;
	return ring->requests;
}

static void free_qp(struct qp *qp)
{
	for (struct ring *ring = &qp->sends; ring <= &qp->receives; ring++)
		if (ring->requests)
			munmap(ring->requests, ring->depth * ring->request_bytes);
	free(qp);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	const struct ibv_qp_cap *cap = &qp_init_attr->cap;

	if (MAX(cap->max_send_wr, cap->max_recv_wr) > MAX_DEPTH || cap->max_inline_data > MAX_INLINE)
		return fail_with(EINVAL);
	struct qp *qp =
		NEW(qp, {pd->context, NULL, pd, qp_init_attr->send_cq, qp_init_attr->recv_cq, .qp_type = IBV_QPT_RC},
		    *qp_init_attr, .maker = getpid());

	if (qp && !(make_ring(&qp->sends, cap->max_send_wr, cap->max_inline_data) &&
		    make_ring(&qp->receives, cap->max_recv_wr, 0))) {
		free_qp(qp);
		qp = NULL;
	}
	if (!qp)
		return fail_with(ENOMEM);
	enter(pd->context);
	while (qps[++last_number % MAX_QPS])
		continue;
	qps[(qp->verbs.qp_num = last_number) % MAX_QPS] = qp;
	((struct cq *)qp->verbs.send_cq)->qps++;
	((struct cq *)qp->verbs.recv_cq)->qps++;
	leave(0);
	return &qp->verbs;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	static long timeouts;
	struct qp *ours = (struct qp *)qp;
	const char *timeouts_wanted = getenv("STANDIN_TIMEOUTS");

	enter(qp->context);
	if (attr->qp_state == IBV_QPS_RTR && timeouts_wanted && timeouts++ < strtol(timeouts_wanted, NULL, 10))
		return leave(errno = ETIMEDOUT);
	if (attr_mask & IBV_QP_DEST_QPN)
		ours->attr = *attr;
	if (attr_mask & IBV_QP_TIMEOUT) {
		ours->attr.timeout = attr->timeout;
		ours->attr.retry_cnt = attr->retry_cnt;
	}
	qp->state = attr->qp_state;
	if (qp->state == IBV_QPS_RESET)
		clear(ours);
	work(ours);
	return leave(0);
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask, struct ibv_qp_init_attr *init_attr)
{
	(void)attr_mask;
	enter(qp->context);
	*attr = ((struct qp *)qp)->attr;
	*init_attr = ((struct qp *)qp)->made;
	attr->qp_state = qp->state;
	attr->cap = init_attr->cap;
	return leave(0);
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	require(((struct qp *)qp)->maker == getpid());
	enter(qp->context);
	clear((struct qp *)qp);
	((struct cq *)qp->send_cq)->qps--;
	((struct cq *)qp->recv_cq)->qps--;
	qps[qp->qp_num % MAX_QPS] = NULL;
	free_qp((struct qp *)qp);
	return leave(0);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context, struct ibv_comp_channel *channel,
			     int comp_vector)
{
	require(context->device == &only.device);
	if (cqe > MAX_DEPTH || comp_vector)
		return fail_with(EINVAL);
	struct cq *cq = NEW(cq, {context, channel, cq_context});

	if (cq)
		rebuild(cq, cqe, 0);
	return (struct ibv_cq *)cq;
}

int ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
	enter(cq->context);
	if (cqe > MAX_DEPTH || cqe < ((struct cq *)cq)->count)
		return leave(EINVAL);
	rebuild((struct cq *)cq, cqe, 0);
	return leave(0);
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	struct channel *channel = (struct channel *)cq->channel;

	enter(cq->context);
	if (((struct cq *)cq)->qps)
		return leave(EBUSY);
	for (int at = 0; channel && at < MAX_EVENTS; at++)
		channel->events[at] = channel->events[at] == cq ? NULL : channel->events[at];
	free(((struct cq *)cq)->entries);
	free(cq);
	return leave(0);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	int events = eventfd(0, EFD_SEMAPHORE);

	return events < 0 ? NULL : NEW(channel, {context, events});
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	close(channel->fd);
	free(channel);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	struct channel *ours = (struct channel *)channel;
	eventfd_t count;

	if (eventfd_read(channel->fd, &count))
		return -1;
	enter(channel->context);
	*cq = ours->events[ours->taken++ % MAX_EVENTS];
	*cq_context = NULL;
	return leave(0);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	eventfd_t count;
	int error = eventfd_read(context->async_fd, &count);

	*event = (struct ibv_async_event){{overflowed}, IBV_EVENT_CQ_ERR};
	return error;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents)
{
	(void)cq, (void)nevents;
}

// It takes any address, as an adapter with a peer-memory module takes a GPU's. Every key is 1.
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access)
{
	(void)iova, (void)access;
	require(pd->context->device == &only.device);
	return NEW(region, {pd->context, pd, addr, length, .lkey = 1, .rkey = 1}, getpid());
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, 0, access);
}

struct ibv_mr *ibv_reg_mr_ex(struct ibv_pd *pd, const size_t *length)
{
	return ibv_reg_mr_iova2(pd, NULL, *length, 0, 0);
}

struct ibv_mr *ibv_reg_buf_mr(struct ibv_pd *pd, void *buf, void *addr, size_t length, int access)
{
	(void)buf;
	return ibv_reg_mr_iova2(pd, addr, length, 0, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	require(mr->context->device == &only.device && ((struct region *)mr)->maker == getpid());
	free(mr);
	return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	require(context->device == &only.device);
	return NEW(ibv_pd, context);
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	free(pd);
	return 0;
}

static struct ibv_context *open_context(struct ibv_device *device)
{
	require(device == &only.device);
	int events = eventfd(0, 0);

	return events < 0
		       ? NULL
		       : NEW(ibv_context, device,
			     {.poll_cq = poll_cq, .req_notify_cq = arm, .post_send = post_send, .post_recv = post_recv},
			     .async_fd = events);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	return open_context(device);
}

// It stands for libmlx5 too.
struct ibv_context *mlx5dv_open_device(struct ibv_device *device, void *attr)
{
	(void)attr;
	return open_context(device);
}

bool mlx5dv_is_supported(struct ibv_device *device)
{
	return device == &only.device;
}

int mlx5dv_init_obj(struct ibv_qp **first, uint64_t type)
{
	require(!(type & 1) || (*first)->context->device == &only.device);
	return 0;
}

int ibv_close_device(struct ibv_context *context)
{
	require(context->device == &only.device && context->ops.poll_cq == poll_cq);
	close(context->async_fd);
	free(context);
	return 0;
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
	static struct ibv_device *list[] = {&only.device, NULL};

	if (num_devices)
		*num_devices = 1;
	return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
	(void)list;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
	require(context->device == &only.device);
	*device_attr = (struct ibv_device_attr){.max_qp_wr = MAX_DEPTH, .max_sge = MAX_SGE, .max_cqe = MAX_DEPTH};
	return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port_num, struct _compat_ibv_port_attr *port_attr)
{
	(void)context, (void)port_num, (void)port_attr;
	return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port_num, int index, union ibv_gid *gid)
{
	(void)context, (void)port_num, (void)index, (void)gid;
	return 0;
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
	return status ? "a failure" : "success";
}
