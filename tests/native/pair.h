// What the test programs share. They know nothing of rdmad. TEST_DEVICE and TEST_GID choose the port.
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define PATIENCE_MS 30000
#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

#define CHECK(condition) ((condition) ? (void)0 : give_up(#condition, __FILE__, __LINE__))
_Noreturn void give_up(const char *condition, const char *file, int line);

extern struct ibv_context *context;
extern struct ibv_pd *pd;
extern uint8_t rnr_retry;

void open_device(void);
struct ibv_cq *make_cq(int entries, struct ibv_comp_channel *channel);
struct ibv_qp *make_qp(struct ibv_cq *send_cq, struct ibv_cq *recv_cq, struct ibv_qp_cap caps, bool signals_all);
struct ibv_mr *make_region(size_t bytes);
void move_to(struct ibv_qp *qp, enum ibv_qp_state state);
void connect_to(struct ibv_qp *qp, const struct ibv_qp *peer);
void connect_pair(struct ibv_qp *one, struct ibv_qp *other);
struct ibv_wc next_completion(struct ibv_cq *cq);
void wait_for_event(struct ibv_comp_channel *channel);
void wait_for_byte(const char *address, char value);
double clock_ms(void);

void run_twins(unsigned int seed, int rounds);
