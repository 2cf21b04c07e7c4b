// What the cases share: a sender and a receiver, connected to each other.
#pragma once

#include "pair.h"

#define DEPTH 63
#define MESSAGE_BYTES ((size_t)1024)

// clang-format off
#define CASE(name) {#name, name}
// clang-format on

struct a_case {
	const char *name;
	void (*run)(void);
};

// It ends with one that has no name.
extern const struct a_case HARM_CASES[];

extern uint32_t first_number, second_number;
extern struct ibv_comp_channel *channel;
extern struct ibv_cq *send_cq, *recv_cq;
extern struct ibv_qp *sender, *receiver;
extern struct ibv_mr *region;

void make_pair(struct ibv_qp_cap caps, int entries);
void make_usual_pair(void);
char *slot(size_t index);
int receive(uint64_t index);
int post(struct ibv_send_wr request);
int send_nothing(uint64_t id, unsigned int flags);
void write_mark(uint32_t rkey, unsigned int flags);
void expect(struct ibv_cq *cq, uint64_t id, enum ibv_wc_status status);
void exchange(void);
void say_and_wait(const char *text);
void leave_completions_kept(void);
void leave_address_space(uint64_t more_bytes);
