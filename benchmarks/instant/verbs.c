// A libibverbs for benchmarks, whose data path takes no time: every request has completed when its post returns.
// It joins two processes, which fork from the one that loads it. Sends are delivered, through shared memory, and the
// time that this takes is counted so that it can be left out. Writes and reads move nothing. Each CQ serves one QP.
//
// With INSTANT_CONTROL_PATH set, making and changing a QP take an adapter's time, and a registration faults its pages
// in.
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#undef ibv_reg_mr
#undef ibv_query_port

enum { MAX_QPS = 1100, MAX_DEPTH = 4096, MAX_SEND_BYTES = 65536, WIRE_SLOTS = 256, LARGE = 1 << 20 };
enum { PAGE_BYTES = 4096 };
// rdma-core's commit 05fc15b44 measured 333 to 402 µs to make a QP, and 631 to 698 µs to connect it in three steps.
enum { CREATE_QP_US = 370, MODIFY_QP_US = 220 };

// What one QP is sent.
struct inbox {
	_Alignas(PAGE_BYTES) atomic_uint put;
	atomic_uint taken;
	atomic_bool armed;
	uint32_t lengths[WIRE_SLOTS];
	char data[WIRE_SLOTS][MAX_SEND_BYTES];
};

// A CQ and its QP. Both have its number.
struct queues {
	struct ibv_cq cq;
	int number, peer;
	unsigned int done_put, done_taken, receives_put, receives_taken;
	uint64_t done[MAX_DEPTH], receive_addresses[MAX_DEPTH], receive_ids[MAX_DEPTH];
};

static struct inbox (*inboxes)[MAX_QPS]; // For each side.
static int bells[2][2]; // A pipe for each side, with the numbers of the CQs that have fired.
static int side;
static uint64_t adapter_ns;
static struct ibv_device device = {.name = "sim0"};
static struct queues queues[MAX_QPS];
static atomic_int queues_made;

__attribute__((constructor)) static void lay_cable(void)
{
	int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE;

	inboxes = mmap(NULL, 2 * sizeof(*inboxes), PROT_READ | PROT_WRITE, flags, -1, 0);
	if (inboxes == MAP_FAILED || pipe2(bells[0], O_NONBLOCK) || pipe2(bells[1], O_NONBLOCK))
		abort();
}

// It forgets what the process before has left on this side.
void instant_choose_side(int chosen)
{
	int number;

	side = chosen;
	while (read(bells[side][0], &number, sizeof(number)) > 0)
		continue;
	if (madvise(inboxes[side], sizeof(inboxes[side]), MADV_REMOVE))
		abort();
}

uint64_t instant_adapter_ns(void)
{
	return adapter_ns;
}

static bool has_control_path(void)
{
	return getenv("INSTANT_CONTROL_PATH"); // NOLINT(concurrency-mt-unsafe): nothing sets it meanwhile.
}

// The caller sleeps, as it does in the kernel, and commands of several threads overlap.
static void wait_for_firmware(long microseconds)
{
	if (has_control_path()) {
		prctl(PR_SET_TIMERSLACK, 1);
		nanosleep(&(struct timespec){.tv_nsec = microseconds * 1000}, NULL);
	}
}

// Not the thread's CPU time, whose system call would itself be counted as the library's.
static uint64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static void ring(int on_side, int number)
{
	struct inbox *inbox = &inboxes[on_side][number];

	if (atomic_load(&inbox->armed) && atomic_exchange(&inbox->armed, false) &&
	    write(bells[on_side][1], &number, sizeof(number)) < 0)
		abort();
}

static void *at(uint64_t address)
{
	return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr): verbs give addresses as numbers.
}

static void deliver(struct inbox *peer, const struct ibv_sge *entry)
{
	unsigned int put = atomic_load(&peer->put);

	if (entry->length > MAX_SEND_BYTES || put - atomic_load(&peer->taken) >= WIRE_SLOTS)
		abort();
	peer->lengths[put % WIRE_SLOTS] = entry->length;
	memcpy(peer->data[put % WIRE_SLOTS], at(entry->addr), entry->length);
	atomic_store(&peer->put, put + 1);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
	uint64_t started = request->opcode == IBV_WR_SEND ? now_ns() : 0;
	struct queues *own = (struct queues *)qp->send_cq;
	unsigned int done_before = own->done_put;

	(void)refused;
	for (; request; request = request->next) {
		if (request->opcode == IBV_WR_SEND)
			deliver(&inboxes[!side][own->peer], request->sg_list);
		if (request->send_flags & IBV_SEND_SIGNALED)
			own->done[own->done_put++ % MAX_DEPTH] = request->wr_id;
	}
	if (started)
		adapter_ns += now_ns() - started;
	// Not left out: waking the peer may put this process to sleep, and that would be taken off its CPU time.
	if (started)
		ring(!side, own->peer);
	if (own->done_put != done_before)
		ring(side, own->number);
	return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
	struct queues *own = (struct queues *)qp->recv_cq;

	(void)refused;
	for (; request; request = request->next, own->receives_put++) {
		own->receive_addresses[own->receives_put % MAX_DEPTH] = request->sg_list->addr;
		own->receive_ids[own->receives_put % MAX_DEPTH] = request->wr_id;
	}
	return 0;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
	struct queues *own = (struct queues *)cq;
	struct inbox *inbox = &inboxes[side][own->number];
	unsigned int taken = atomic_load(&inbox->taken), put = atomic_load(&inbox->put);
	uint64_t started = taken != put ? now_ns() : 0;
	uint32_t qp_num = (uint32_t)own->number;
	int count = 0;

	for (; count < most && own->done_taken != own->done_put; count++)
		completions[count] =
			(struct ibv_wc){.wr_id = own->done[own->done_taken++ % MAX_DEPTH], .qp_num = qp_num};
	for (; count < most && taken != put; count++, taken++, own->receives_taken++) {
		uint32_t length = inbox->lengths[taken % WIRE_SLOTS], slot = own->receives_taken % MAX_DEPTH;

		if (own->receives_taken == own->receives_put)
			abort();
		memcpy(at(own->receive_addresses[slot]), inbox->data[taken % WIRE_SLOTS], length);
		completions[count] = (struct ibv_wc){
			.wr_id = own->receive_ids[slot], .opcode = IBV_WC_RECV, .byte_len = length, .qp_num = qp_num};
	}
	if (started) {
		atomic_store(&inbox->taken, taken);
		adapter_ns += now_ns() - started;
	}
	return count;
}

static int arm(struct ibv_cq *cq, int solicited_only)
{
	(void)solicited_only;
	atomic_store(&inboxes[side][((struct queues *)cq)->number].armed, true);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	int number;

	if (read(channel->fd, &number, sizeof(number)) < 0)
		return -1;
	*cq = &queues[number].cq;
	*cq_context = NULL;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents)
{
	(void)cq, (void)nevents;
}

// The rest only makes and frees objects.

static void *copy_of(const void *object, size_t size_bytes)
{
	void *copy = malloc(size_bytes);

	return copy ? memcpy(copy, object, size_bytes) : NULL;
}

#define NEW(type, ...) ((struct type *)copy_of(&(struct type){__VA_ARGS__}, sizeof(struct type)))
#define FREES(name, type, parameter)       \
	int name(struct type *(parameter)) \
	{                                  \
		free(parameter);           \
		return 0;                  \
	}

FREES(ibv_close_device, ibv_context, context)
FREES(ibv_dealloc_pd, ibv_pd, pd)
FREES(ibv_dereg_mr, ibv_mr, mr)
FREES(ibv_destroy_comp_channel, ibv_comp_channel, channel)
FREES(ibv_destroy_qp, ibv_qp, qp)

int ibv_destroy_cq(struct ibv_cq *cq)
{
	(void)cq;
	return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
	return IBV_FORK_UNNEEDED;
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
	static struct ibv_device *list[] = {&device, NULL};

	if (num_devices)
		*num_devices = 1;
	return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
	(void)list;
}

int ibv_get_device_index(struct ibv_device *device)
{
	(void)device;
	return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	return NEW(ibv_context, .device = device, .cmd_fd = eventfd(0, 0), .async_fd = eventfd(0, 0),
		   .ops = {.poll_cq = poll_cq, .req_notify_cq = arm, .post_send = post_send, .post_recv = post_recv});
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
	(void)context;
	*device_attr = (struct ibv_device_attr){.max_qp = MAX_QPS,
						.max_qp_wr = MAX_DEPTH,
						.max_cqe = LARGE,
						.max_sge = 1,
						.max_mr = LARGE,
						.max_qp_rd_atom = 1,
						.max_qp_init_rd_atom = 1};
	return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port_num, struct _compat_ibv_port_attr *port_attr)
{
	(void)context, (void)port_num, (void)port_attr;
	return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	return NEW(ibv_pd, .context = context);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	(void)access;
	if (has_control_path() && madvise(addr, length, MADV_POPULATE_WRITE))
		return NULL;
	return NEW(ibv_mr, .context = pd->context, .pd = pd, .addr = addr, .length = length);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	return NEW(ibv_comp_channel, .context = context, .fd = bells[side][0]);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context, struct ibv_comp_channel *channel,
			     int comp_vector)
{
	int number = atomic_fetch_add(&queues_made, 1) + 1;

	(void)comp_vector;
	if (number >= MAX_QPS)
		abort();
	queues[number].number = number;
	queues[number].cq =
		(struct ibv_cq){.context = context, .channel = channel, .cq_context = cq_context, .cqe = cqe};
	return &queues[number].cq;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	if (qp_init_attr->cap.max_send_wr > MAX_DEPTH || qp_init_attr->cap.max_recv_wr > MAX_DEPTH) {
		errno = EINVAL;
		return NULL;
	}
	wait_for_firmware(CREATE_QP_US);
	return NEW(ibv_qp, .context = pd->context, .pd = pd, .send_cq = qp_init_attr->send_cq,
		   .recv_cq = qp_init_attr->recv_cq,
		   .qp_num = (uint32_t)((struct queues *)qp_init_attr->send_cq)->number,
		   .qp_type = qp_init_attr->qp_type);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	wait_for_firmware(MODIFY_QP_US);
	if (attr_mask & IBV_QP_DEST_QPN)
		((struct queues *)qp->send_cq)->peer = (int)(attr->dest_qp_num % MAX_QPS);
	if (attr_mask & IBV_QP_STATE)
		qp->state = attr->qp_state;
	return 0;
}
