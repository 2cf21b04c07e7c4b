// The cases in which a preload library could harm a program, or leave its death unexplained.
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"

#define POLLERS 8
#define FIRST_ID 1000
#define NEVER_TAKEN 0xdead // By the stand-in.
#define REGION_BYTES ((size_t)4 << 20)

static atomic_int completed;

static void *poll_until_all_have_come(void *cached)
{
	struct ibv_wc completion;

	for (double give_up_at = clock_ms() + PATIENCE_MS; completed < DEPTH;) {
		CHECK(clock_ms() < give_up_at);
		if (((__typeof__(context->ops.poll_cq))cached)(send_cq, 1, &completion) == 1) {
			CHECK(completion.wr_id >= FIRST_ID && completion.wr_id < FIRST_ID + DEPTH);
			completed++;
		}
	}
	return NULL;
}

// Threads are polling, through a pointer that they took at the start, when the first elastic QP comes.
static void cached_poll(void)
{
	pthread_t threads[POLLERS];

	send_cq = make_cq(2 * DEPTH, NULL);
	for (int at = 0; at < POLLERS; at++)
		CHECK(!pthread_create(&threads[at], NULL, poll_until_all_have_come, context->ops.poll_cq));
	usleep(20000);
	sender = make_qp(send_cq, send_cq, (struct ibv_qp_cap){DEPTH, 1, 1, 1, 0}, true);
	connect_to(sender, sender);
	for (uint64_t at = 0; at < DEPTH; at++)
		CHECK(!post((struct ibv_send_wr){FIRST_ID + at, .opcode = IBV_WR_RDMA_WRITE}));
	for (int at = 0; at < POLLERS; at++)
		CHECK(!pthread_join(threads[at], NULL));
}

static void send_inline(const char *bytes)
{
	struct ibv_sge piece = {(uintptr_t)bytes, 900, 0};

	CHECK(!post((struct ibv_send_wr){0, NULL, &piece, 1, IBV_WR_SEND, IBV_SEND_INLINE}));
}

// The parent then needs both its inline blocks and its wake-up QP.
static void child_closes(void)
{
	static char bytes[MESSAGE_BYTES] = "sent";
	int status;

	channel = ibv_create_comp_channel(context);
	make_pair((struct ibv_qp_cap){DEPTH, 1, 1, 1, 900}, DEPTH);
	pid_t child = fork();

	if (!child)
		_exit(ibv_close_device(context));
	CHECK(waitpid(child, &status, 0) == child && !status);
	for (uint64_t at = 0; at < DEPTH; at++)
		CHECK(!receive(at));
	for (int at = 0; at < 20; at++)
		send_inline(bytes);
	write_mark(region->rkey, 0);
	wait_for_byte(slot(DEPTH), 1);
	CHECK(!ibv_req_notify_cq(recv_cq, 0));
	wait_for_event(channel);
	expect(recv_cq, 0, IBV_WC_SUCCESS);
	CHECK(strcmp(slot(19), "sent") == 0);
}

// As a handler that starts a debugger does. Meanwhile another thread comes to want the CQ.
static void fork_and_exit(int signal)
{
	(void)signal;
	sleep(1);
	if (fork())
		wait(NULL);
	_exit(0);
}

static void crash_forks(void)
{
	make_pair((struct ibv_qp_cap){DEPTH, 1, 1, 1, 900}, DEPTH);
	for (uint64_t at = 0; at < 20; at++)
		CHECK(!send_nothing(at, 0));
	CHECK(signal(SIGSEGV, fork_and_exit) != SIG_ERR);
	send_inline((const char *)8);
	CHECK(!"it crashed");
}

// The number is how many sends come before it, and wait for the peer.
static void refused_for_good(void)
{
	make_usual_pair();
	for (uint64_t at = 0; at < first_number; at++)
		CHECK(!send_nothing(at, 0));
	int error = post((struct ibv_send_wr){DEPTH, .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = NEVER_TAKEN});

	for (uint64_t at = 0; at < first_number; at++)
		CHECK(!receive(at));
	if (error != ENOMEM)
		expect(send_cq, DEPTH, IBV_WC_LOC_QP_OP_ERR);
}

// The numbers are the depth, and the KiB of address space that it has left. Then it takes all that remains.
static void fills_its_depth(void)
{
	region = make_region(MESSAGE_BYTES);
	recv_cq = make_cq(32767, NULL);
	leave_address_space((uint64_t)second_number << 10);
	receiver = make_qp(recv_cq, recv_cq, (struct ibv_qp_cap){1, first_number, 1, 1, 0}, false);
	connect_to(receiver, receiver);
	while (mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
		continue;
	for (uint32_t at = 0; at < first_number; at++)
		CHECK(!receive(0));
}

static void out_of_mappings(void)
{
	send_cq = make_cq(DEPTH, NULL);
	for (int protection = 0; mmap(NULL, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;)
		protection ^= PROT_READ;
	make_qp(send_cq, send_cq, (struct ibv_qp_cap){1, 1, 1, 1, 0}, false);
}

static void out_of_files(void)
{
	CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){40, 40}));
	for (;;)
		CHECK(ibv_create_comp_channel(context));
}

// The number chooses the way, and all but the first take the host's memory.
static void registers(void)
{
	void *memory = mmap(NULL, REGION_BYTES, first_number ? PROT_READ | PROT_WRITE : PROT_NONE,
			    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *(*by_attributes)(struct ibv_pd *, void *) = dlsym(RTLD_DEFAULT, "ibv_reg_mr_ex");
	struct ibv_mr *(*by_buffer)(struct ibv_pd *, void *, void *, size_t, int) =
		dlsym(RTLD_DEFAULT, "ibv_reg_buf_mr");
	struct ibv_context *(*open_directly)(struct ibv_device *, void *) = dlsym(RTLD_DEFAULT, "mlx5dv_open_device");
	uint64_t attributes[9] = {REGION_BYTES, 0, 2, 0, (uintptr_t)memory};

	if (first_number == 4)
		pd = ibv_alloc_pd(open_directly(context->device, NULL));
	if (first_number == 2)
		CHECK(by_attributes(pd, attributes));
	else if (first_number == 3)
		CHECK(by_buffer(pd, NULL, memory, REGION_BYTES, 0));
	else
		CHECK(ibv_reg_mr(pd, memory, REGION_BYTES, 0));
}

// The numbers are how many QPs of 30,000 it fills before it polls, and whether it reads asynchronous events.
static void large_cq(void)
{
	struct ibv_async_event event;
	struct ibv_wc completions[16];
	uint32_t seen = 0;

	send_cq = make_cq(262144, NULL);
	for (uint32_t at = 0; at < first_number; at++) {
		sender = make_qp(send_cq, send_cq, (struct ibv_qp_cap){1, 30000, 1, 1, 0}, false);
		connect_to(sender, sender);
		for (int each = 0; each < 30000; each++)
			CHECK(!ibv_post_recv(sender, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0}));
		move_to(sender, IBV_QPS_ERR);
	}
	CHECK(!second_number || !ibv_get_async_event(context, &event));
	for (double give_up_at = clock_ms() + PATIENCE_MS; seen < first_number * 30000 && clock_ms() < give_up_at;) {
		int count = ibv_poll_cq(send_cq, 16, completions);

		CHECK(count >= 0);
		seen += count;
	}
}

// Its CQ is cut and outgrown, is never found empty and never holds more than one, and some other event is waiting.
static void never_idle(void)
{
	send_cq = make_cq(262144, NULL);
	sender = make_qp(send_cq, send_cq, (struct ibv_qp_cap){30000, 30000, 1, 1, 0}, false);
	region = make_region((size_t)MESSAGE_BYTES * (DEPTH + 1));
	connect_to(sender, sender);
	CHECK(!eventfd_write(context->async_fd, 1));
	for (int each = 0; each <= send_cq->cqe; each++) {
		write_mark(region->rkey, IBV_SEND_SIGNALED);
		expect(send_cq, DEPTH, IBV_WC_SUCCESS);
	}
	CHECK(ibv_poll_cq(send_cq, 1, &(struct ibv_wc){0}) == 0);
}

static void prints_timeout(void)
{
	struct ibv_qp_init_attr made;
	struct ibv_qp_attr attributes;

	make_usual_pair();
	CHECK(!ibv_query_qp(sender, &attributes, IBV_QP_TIMEOUT, &made));
	printf("%d\n", attributes.timeout);
}

const struct a_case HARM_CASES[] = {CASE(cached_poll),	   CASE(never_idle),	   CASE(child_closes),
				    CASE(crash_forks),	   CASE(refused_for_good), CASE(fills_its_depth),
				    CASE(out_of_mappings), CASE(out_of_files),	   CASE(registers),
				    CASE(large_cq),	   CASE(prints_timeout),   {0}};
