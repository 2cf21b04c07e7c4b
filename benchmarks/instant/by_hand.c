// Makes connections one after another between two processes, as a plain verbs program does, and prints the milliseconds
// from the first `connect` to the last connection's first message. Each has the queues and the memory of a default
// grant. Usage: by_hand COUNT
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SEND_WR = 64, RECV_WR = 192, BLOCK_BYTES = 4096, MESSAGE_BYTES = 64 };

void instant_choose_side(int chosen);

static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;

static void require(int holds)
{
	if (!holds)
		abort();
}

static double now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static void open_device(int side)
{
	instant_choose_side(side);
	pd = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0]));
	channel = ibv_create_comp_channel(pd->context);
}

static void move_to(struct ibv_qp *qp, enum ibv_qp_state state, uint32_t peer)
{
	struct ibv_qp_attr wanted = {.qp_state = state, .dest_qp_num = peer};

	require(!ibv_modify_qp(qp, &wanted, IBV_QP_STATE | (peer ? IBV_QP_DEST_QPN : 0)));
}

// The two ends do this at the same time. `block` becomes the first of the send ring.
static struct ibv_qp *set_up(int sock, struct ibv_sge *block)
{
	size_t size_bytes = (size_t)(SEND_WR + RECV_WR) * BLOCK_BYTES;
	struct ibv_mr *mr = ibv_reg_mr(pd, aligned_alloc(BLOCK_BYTES, size_bytes), size_bytes, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_cq *cq = ibv_create_cq(pd->context, SEND_WR + RECV_WR, NULL, channel, 0);
	struct ibv_qp_init_attr wanted = {
		.send_cq = cq, .recv_cq = cq, .cap = {SEND_WR, RECV_WR, 1, 1}, .qp_type = IBV_QPT_RC};
	struct ibv_qp *qp = ibv_create_qp(pd, &wanted);
	uint32_t peer;

	require(mr && qp && !setsockopt(sock, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
	move_to(qp, IBV_QPS_INIT, 0);
	for (uintptr_t slot = SEND_WR; slot < SEND_WR + RECV_WR; slot++) {
		struct ibv_sge entry = {(uintptr_t)mr->addr + slot * BLOCK_BYTES, BLOCK_BYTES, mr->lkey};
		struct ibv_recv_wr request = {.sg_list = &entry, .num_sge = 1}, *refused;

		require(!ibv_post_recv(qp, &request, &refused));
	}
	require(!ibv_req_notify_cq(cq, 0));
	require(send(sock, &qp->qp_num, sizeof(peer), 0) > 0 && recv(sock, &peer, sizeof(peer), MSG_WAITALL) > 0);
	move_to(qp, IBV_QPS_RTR, peer);
	move_to(qp, IBV_QPS_RTS, 0);
	*block = (struct ibv_sge){(uintptr_t)mr->addr, MESSAGE_BYTES, mr->lkey};
	return qp;
}

static void greet(int listener)
{
	int sock = accept(listener, NULL, NULL);
	struct ibv_sge block;
	struct ibv_qp *qp = set_up(sock, &block);
	struct ibv_send_wr request = {.sg_list = &block, .num_sge = 1, .opcode = IBV_WR_SEND}, *refused;
	char is_ready;

	require(recv(sock, &is_ready, 1, 0) == 1 && !ibv_post_send(qp, &request, &refused));
}

static void be_greeted(const struct sockaddr_in *address)
{
	int sock = socket(AF_INET, SOCK_STREAM, 0);
	struct ibv_wc completion;
	struct ibv_sge block;
	struct ibv_cq *cq;
	void *unused;

	require(sock >= 0 && !connect(sock, (const struct sockaddr *)address, sizeof(*address)));
	set_up(sock, &block);
	require(send(sock, "!", 1, 0) == 1 && poll(&(struct pollfd){channel->fd, POLLIN}, 1, -1) == 1);
	require(!ibv_get_cq_event(channel, &cq, &unused));
	ibv_ack_cq_events(cq, 1);
	require(ibv_poll_cq(cq, 1, &completion) == 1 && completion.byte_len == MESSAGE_BYTES);
}

int main(int count, char **arguments)
{
	long connections = count > 1 ? strtol(arguments[1], NULL, 10) : 1;
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
	int listener = socket(AF_INET, SOCK_STREAM, 0), is_connector;
	double started;

	require(listener >= 0 && !bind(listener, (struct sockaddr *)&address, sizeof(address)) && !listen(listener, 1));
	require(!getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof(address)}));
	is_connector = fork() != 0;
	open_device(is_connector);
	started = now_ms();
	for (long made = 0; made < connections; made++)
		is_connector ? be_greeted(&address) : greet(listener);
	if (is_connector) {
		printf("%f\n", now_ms() - started);
		wait(NULL);
	}
	return 0;
}
