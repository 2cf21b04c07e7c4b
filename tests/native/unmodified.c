// A verbs program for each case that no packaged tool shows: unmodified CASE [NUMBER [NUMBER]]
// A case that does not hold says so, and exits with 1.
#include <infiniband/mlx5dv.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"

// Not every libibverbs that it is run with has a libmlx5 beside it.
#pragma weak mlx5dv_init_obj

static void inline_data(void)
{
	char bytes[MESSAGE_BYTES];
	struct ibv_sge piece = {(uintptr_t)bytes, 0, 0};

	make_pair((struct ibv_qp_cap){DEPTH, 1, 1, 1, first_number}, DEPTH);
	for (uint32_t at = 0; at < DEPTH; at++) {
		memset(bytes, (int)at + 1, sizeof(bytes));
		piece.length = at % 3 ? first_number : at;
		CHECK(!post((struct ibv_send_wr){at, NULL, &piece, 1, IBV_WR_SEND, IBV_SEND_INLINE}));
	}
	explicit_bzero(bytes, sizeof(bytes));
	for (uint32_t at = 0; at < DEPTH; at++) {
		CHECK(!receive(at));
		uint32_t length = next_completion(recv_cq).byte_len;

		memset(bytes, (int)at + 1, sizeof(bytes));
		CHECK(length == (at % 3 ? first_number : at) && memcmp(slot(at), bytes, length) == 0);
	}
	piece.length = first_number + 1;
	CHECK(post((struct ibv_send_wr){0, NULL, &piece, 1, IBV_WR_SEND, IBV_SEND_INLINE}) == EINVAL);
}

// The numbers are the depths.
static void deep(void)
{
	struct ibv_qp_init_attr made;
	struct ibv_qp_attr attributes;

	make_pair((struct ibv_qp_cap){first_number, second_number, 1, 1, 0}, 32767);
	CHECK(!ibv_query_qp(sender, &attributes, IBV_QP_CAP | IBV_QP_MIN_RNR_TIMER, &made));
	CHECK(attributes.cap.max_send_wr >= first_number && made.cap.max_recv_wr >= second_number);
	CHECK(attributes.min_rnr_timer == 16);
	exchange();
}

// That is room for its backlogs, and not for the device's rings.
static void short_of_memory(void)
{
	leave_address_space(24 << 20);
	deep();
}

static void past_the_depth(void)
{
	struct ibv_sge pieces[40] = {0};

	make_usual_pair();
	for (uint64_t at = 0; at < DEPTH; at++) {
		CHECK(post((struct ibv_send_wr){at, NULL, pieces, 40, .opcode = IBV_WR_SEND}));
		CHECK(!send_nothing(at, IBV_SEND_SIGNALED));
	}
	CHECK(abs(send_nothing(DEPTH, 0)) == ENOMEM);
	move_to(sender, IBV_QPS_ERR);
	for (uint64_t at = 0; at < DEPTH; at++) {
		expect(send_cq, at, IBV_WC_WR_FLUSH_ERR);
		CHECK(!receive(at));
	}
	CHECK(abs(receive(DEPTH)) == ENOMEM);
}

// The binds come behind many writes, and the last needs both. Soft-RoCE cannot retry across a bind, so there is no
// send.
static void windows(void)
{
	make_usual_pair();
	struct ibv_mw *old_kind = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = {
		100, IBV_SEND_SIGNALED, {region, (uintptr_t)slot(DEPTH), 1, IBV_ACCESS_REMOTE_WRITE}};

	CHECK(old_kind);
	for (uint64_t at = 0; at < 40; at++)
		CHECK(!post((struct ibv_send_wr){at, .opcode = IBV_WR_RDMA_WRITE,
						 .send_flags = at == 39 ? IBV_SEND_SIGNALED : 0}));
	CHECK(!ibv_bind_mw(sender, old_kind, &bind));
	bind.wr_id = 101;
	CHECK(!ibv_bind_mw(sender, old_kind, &bind));
	write_mark(old_kind->rkey, IBV_SEND_SIGNALED);
	expect(send_cq, 39, IBV_WC_SUCCESS);
	expect(send_cq, 100, IBV_WC_SUCCESS);
	expect(send_cq, 101, IBV_WC_SUCCESS);
	expect(send_cq, DEPTH, IBV_WC_SUCCESS);
	CHECK(*slot(DEPTH) == 1 && !ibv_dealloc_mw(old_kind));
}

static void sleeper(void)
{
	channel = ibv_create_comp_channel(context);
	leave_completions_kept();
	for (uint64_t at = 0; at < 10; at++) {
		CHECK(!ibv_req_notify_cq(recv_cq, (int)at % 2));
		wait_for_event(channel);
		expect(recv_cq, at, IBV_WC_SUCCESS);
	}
}

static void purged(void)
{
	struct ibv_wc completion;

	leave_completions_kept();
	CHECK(!ibv_destroy_qp(receiver) && !ibv_poll_cq(recv_cq, 1, &completion));
}

// The device's receives are all used up just before the failure, so no flush tells of it.
static void late_receives(void)
{
	// Soft-RoCE gives the sender more than that, and after a pause nothing looks at the backlog for some time.
	make_pair((struct ibv_qp_cap){first_number, 1, 1, 1, 0}, DEPTH);
	for (uint64_t at = 0; at < DEPTH; at++)
		CHECK(!receive(at));
	usleep(50000);
	for (uint64_t at = 0; at < first_number; at++)
		CHECK(!send_nothing(at, 0));
	write_mark(region->rkey ^ 0x55, 0);
	expect(send_cq, DEPTH, IBV_WC_REM_ACCESS_ERR);
	for (uint64_t at = 0; at < DEPTH; at++)
		expect(recv_cq, at, at < first_number ? IBV_WC_SUCCESS : IBV_WC_WR_FLUSH_ERR);
}

// Soft-RoCE refuses an atomic at an odd address, which we learn only when its turn comes.
static void refused_late(void)
{
	make_usual_pair();
	struct ibv_sge piece = {(uintptr_t)slot(0), 8, region->lkey};

	for (uint64_t at = 0; at < 40; at++)
		CHECK(!send_nothing(at, 0));
	CHECK(!post(
		(struct ibv_send_wr){40, NULL, &piece, 1, IBV_WR_ATOMIC_FETCH_AND_ADD, .wr.atomic.remote_addr = 1}));
	CHECK(!send_nothing(41, 0));
	for (uint64_t at = 0; at < 40; at++)
		CHECK(!receive(at));
	struct ibv_wc completion = next_completion(send_cq);

	while (completion.wr_id < 40)
		completion = next_completion(send_cq);
	CHECK(completion.wr_id == 40 && completion.status == IBV_WC_LOC_QP_OP_ERR);
	expect(send_cq, 41, IBV_WC_WR_FLUSH_ERR);
}

// As on an adapter, a slot is free only once the program has polled its completion.
static void paced_by_polls(void)
{
	struct ibv_send_wr write = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};

	make_usual_pair();
	for (uint64_t at = 0; at < DEPTH; at++)
		CHECK(!post(write));
	for (int at = 0; at < 2 * DEPTH; at++) {
		usleep(1000);
		CHECK(post(write) == ENOMEM);
		expect(send_cq, 0, IBV_WC_SUCCESS);
		CHECK(!post(write));
	}
}

static void *post_for_ever(void *unused)
{
	struct ibv_wc completions[8];

	while (ibv_poll_cq(send_cq, 8, completions) >= 0)
		post((struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED});
	return unused;
}

static void cancelled(void)
{
	pthread_t thread;

	make_usual_pair();
	CHECK(!pthread_create(&thread, NULL, post_for_ever, NULL));
	usleep(20000);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, NULL) && !ibv_destroy_qp(sender));
}

static void direct_view(void)
{
	make_usual_pair();
	struct ibv_cq *viewed = make_cq(DEPTH, NULL);
	struct mlx5dv_obj views = {.qp.in = sender, .cq.in = send_cq};

	CHECK(mlx5dv_init_obj(&views, MLX5DV_OBJ_QP) == EOPNOTSUPP &&
	      mlx5dv_init_obj(&views, MLX5DV_OBJ_CQ) == EOPNOTSUPP);
	views.cq.in = viewed;
	CHECK(!mlx5dv_init_obj(&views, MLX5DV_OBJ_CQ));
	views.qp.in = make_qp(viewed, viewed, (struct ibv_qp_cap){DEPTH, DEPTH, 1, 1, 0}, false);
	CHECK(!mlx5dv_init_obj(&views, MLX5DV_OBJ_QP));
}

static void extended(void)
{
	struct ibv_cq *cq =
		first_number ? ibv_cq_ex_to_cq(ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = 1}))
			     : make_cq(1, NULL);
	struct ibv_qp_init_attr_ex wanted = {.send_cq = cq,
					     .recv_cq = cq,
					     .cap = {1 << 21, 1, 1, 1, 0},
					     .qp_type = IBV_QPT_RC,
					     .pd = pd,
					     .comp_mask = IBV_QP_INIT_ATTR_PD |
							  (first_number ? 0 : IBV_QP_INIT_ATTR_SEND_OPS_FLAGS),
					     .send_ops_flags = IBV_QP_EX_WITH_SEND};

	for (int tries = 0; tries < 100; tries++)
		CHECK(!ibv_create_qp_ex(context, &wanted) && errno == EINVAL);
	wanted.cap.max_send_wr = DEPTH;
	CHECK(ibv_create_qp_ex(context, &wanted));
	say_and_wait("made");
}

// For each line of input it makes that many QPs and regions, or frees all for -1. The numbers are size and depth.
static void hold(void)
{
	static struct ibv_mr *regions[1000];
	static struct ibv_qp *qps[1000];
	struct ibv_cq *cq = make_cq(32767, NULL);
	char line[32];
	int count = 0;

	while (fgets(line, sizeof(line), stdin)) {
		long more = strtol(line, NULL, 10);

		for (; more < 0 && count; count--)
			CHECK(!ibv_dereg_mr(regions[count - 1]) && !ibv_destroy_qp(qps[count - 1]));
		for (; more > 0; more--, count++) {
			regions[count] = make_region(first_number);
			qps[count] = make_qp(cq, cq, (struct ibv_qp_cap){second_number, DEPTH, 1, 1, 0}, false);
		}
		printf("%d\n", count);
		CHECK(!fflush(stdout));
	}
}

// It never pauses, and so would keep what it has leased.
static void busy(void)
{
	region = make_region(1);
	puts("busy");
	CHECK(!fflush(stdout));
	for (;; usleep(5000))
		CHECK(!ibv_dereg_mr(ibv_reg_mr(pd, region->addr, 1, 0)));
}

static void forks(void)
{
	int status;

	leave_completions_kept();
	pid_t child = fork();

	if (!child) {
		open_device();
		make_usual_pair();
		exchange();
		say_and_wait("both");
		_exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child && !status);
	for (uint64_t at = 0; at < 20; at++)
		expect(recv_cq, at, IBV_WC_SUCCESS);
	execlp("sh", "sh", "-c", "echo replaced; exec cat", NULL);
}

// A signal that the program blocks stays pending only if no thread of ours takes it.
static void ends_by_pthread_exit(void)
{
	sigset_t signals;

	leave_completions_kept();
	sigemptyset(&signals);
	sigaddset(&signals, SIGTERM);
	CHECK(!pthread_sigmask(SIG_BLOCK, &signals, NULL) && !kill(getpid(), SIGTERM));
	usleep(100000);
	CHECK(sigwaitinfo(&signals, NULL) == SIGTERM);
	puts("flushed at exit");
	pthread_exit(NULL);
}

static void takes_our_descriptor(void)
{
	FILE *file = tmpfile();
	struct stat status;

	for (int descriptor = 3; descriptor < 20; descriptor++)
		if (!fstat(descriptor, &status) && S_ISSOCK(status.st_mode))
			CHECK(dup2(fileno(file), descriptor) == descriptor);
	make_usual_pair();
	say_and_wait("made");
	CHECK(!fstat(fileno(file), &status) && !status.st_size);
}

static void closes_with_a_backlog(void)
{
	for (int times = 0; times < 3; times++) {
		channel = ibv_create_comp_channel(context);
		leave_completions_kept();
		CHECK(ibv_destroy_cq(recv_cq) == EBUSY);
		CHECK(ibv_resize_cq(send_cq, 200) == EOPNOTSUPP || send_cq->cqe >= 200);
		expect(recv_cq, 0, IBV_WC_SUCCESS);
		CHECK(!ibv_close_device(context));
		open_device();
	}
	say_and_wait("closed");
}

// Prints the milliseconds for each line of input. The first number is how many, and the second which of the two.
static void time_making(void)
{
	static void *made[1000];
	static char memory[1 << 16];
	struct ibv_cq *cq = make_cq(DEPTH, NULL);

	while (getchar() != EOF) {
		double start = clock_ms();

		for (uint32_t at = 0; at < first_number && second_number; at++)
			CHECK(made[at] = ibv_reg_mr(pd, memory, sizeof(memory), ALL_ACCESS));
		for (uint32_t at = 0; at < first_number && !second_number; at++) {
			made[at] = make_qp(cq, cq, (struct ibv_qp_cap){16, 48, 1, 1, 0}, false);
			connect_to(made[at], made[at]);
		}
		double end = clock_ms();

		for (uint32_t at = 0; at < first_number; at++)
			CHECK(!(second_number ? ibv_dereg_mr(made[at]) : ibv_destroy_qp(made[at])));
		printf("%f\n", end - start);
		CHECK(!fflush(stdout));
	}
}

static void twins(void)
{
	run_twins(first_number, (int)second_number);
}

static void quick(void)
{
	make_pair((struct ibv_qp_cap){DEPTH, 1, 1, 1, 0}, first_number ? (int)first_number : DEPTH);
	exchange();
}

int main(int count, char **arguments)
{
	static const struct a_case cases[] = {CASE(inline_data),
					      CASE(deep),
					      CASE(short_of_memory),
					      CASE(past_the_depth),
					      CASE(windows),
					      CASE(sleeper),
					      CASE(purged),
					      CASE(paced_by_polls),
					      CASE(cancelled),
					      CASE(late_receives),
					      CASE(refused_late),
					      CASE(direct_view),
					      CASE(extended),
					      CASE(hold),
					      CASE(busy),
					      CASE(forks),
					      CASE(ends_by_pthread_exit),
					      CASE(takes_our_descriptor),
					      CASE(closes_with_a_backlog),
					      CASE(time_making),
					      CASE(twins),
					      CASE(quick),
					      {0}};
	const struct a_case *found = NULL;

	CHECK(count > 1);
	first_number = count > 2 ? (uint32_t)strtoul(arguments[2], NULL, 10) : 0;
	second_number = count > 3 ? (uint32_t)strtoul(arguments[3], NULL, 10) : 0;
	for (int table = 0; table < 2; table++)
		for (const struct a_case *each = table ? HARM_CASES : cases; each->name; each++)
			found = strcmp(each->name, arguments[1]) == 0 ? each : found;
	CHECK(found);
	open_device();
	found->run();
	return 0;
}
