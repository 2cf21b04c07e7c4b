#include "cases.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

uint32_t first_number, second_number;
struct ibv_comp_channel *channel;
struct ibv_cq *send_cq, *recv_cq;
struct ibv_qp *sender, *receiver;
struct ibv_mr *region;

void make_pair(struct ibv_qp_cap caps, int entries)
{
	region = make_region(MESSAGE_BYTES * (DEPTH + 1));
	send_cq = make_cq(entries, channel);
	recv_cq = make_cq(DEPTH, channel);
	receiver = make_qp(recv_cq, recv_cq, (struct ibv_qp_cap){1, DEPTH, 1, 1, 0}, false);
	sender = make_qp(send_cq, recv_cq, caps, false);
	connect_pair(sender, receiver);
}

void make_usual_pair(void)
{
	make_pair((struct ibv_qp_cap){DEPTH, 1, 1, 1, 0}, DEPTH);
}

char *slot(size_t index)
{
	return (char *)region->addr + index * MESSAGE_BYTES;
}

int receive(uint64_t index)
{
	struct ibv_sge piece = {(uintptr_t)slot(index), MESSAGE_BYTES, region->lkey};
	struct ibv_recv_wr request = {index, NULL, &piece, 1}, *bad = NULL;
	int error = ibv_post_recv(receiver, &request, &bad);

	CHECK(!error || bad == &request);
	return error;
}

int post(struct ibv_send_wr request)
{
	struct ibv_send_wr *bad = NULL;
	int error = ibv_post_send(sender, &request, &bad);

	CHECK(!error || bad == &request);
	return error;
}

int send_nothing(uint64_t id, unsigned int flags)
{
	return post((struct ibv_send_wr){id, .opcode = IBV_WR_SEND, .send_flags = flags});
}

// Sets the last slot's first byte to the next value of the one before.
void write_mark(uint32_t rkey, unsigned int flags)
{
	++*slot(DEPTH - 1);
	struct ibv_sge piece = {(uintptr_t)slot(DEPTH - 1), 1, region->lkey};

	CHECK(!post((struct ibv_send_wr){DEPTH, NULL, &piece, 1, IBV_WR_RDMA_WRITE, flags,
					 .wr.rdma = {(uintptr_t)slot(DEPTH), rkey}}));
}

void expect(struct ibv_cq *cq, uint64_t id, enum ibv_wc_status status)
{
	struct ibv_wc completion = next_completion(cq);

	if (completion.wr_id != id || completion.status != status)
		(void)fprintf(stderr, "%d: %s\n", (int)completion.wr_id, ibv_wc_status_str(completion.status));
	CHECK(completion.wr_id == id && completion.status == status);
}

void exchange(void)
{
	for (uint64_t at = 0; at < DEPTH; at++)
		CHECK(!receive(at) && !send_nothing(at, at + 1 == DEPTH ? IBV_SEND_SIGNALED : 0));
	expect(send_cq, DEPTH - 1, IBV_WC_SUCCESS);
	for (uint64_t at = 0; at < DEPTH; at++)
		expect(recv_cq, at, IBV_WC_SUCCESS);
}

void say_and_wait(const char *text)
{
	puts(text);
	CHECK(!fflush(stdout));
	(void)getchar();
}

// Receives complete while it does not poll. All but the last few are then kept for it, and none is on the device.
void leave_completions_kept(void)
{
	make_usual_pair();
	for (uint64_t at = 0; at < DEPTH; at++)
		CHECK(!receive(at));
	for (uint64_t at = 0; at < 20; at++)
		CHECK(!send_nothing(at, 0));
	write_mark(region->rkey, 0);
	wait_for_byte(slot(DEPTH), 1);
}

void leave_address_space(uint64_t more_bytes)
{
	char text[64] = "";
	int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);

	CHECK(read(file, text, sizeof(text) - 1) > 0 && !close(file));
	rlim_t bytes = strtoul(text, NULL, 10) * 4096 + more_bytes;

	CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){bytes, bytes}));
}
