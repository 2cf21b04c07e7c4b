// What becomes of a CQ's completions once elastic queues are on it. For each of these its lock must be held.
#pragma once

#include "cq.h"

int completions_poll(struct cq *cq, int most, struct ibv_wc *completions);
int completions_arm(struct cq *cq, int solicited_only);
// Takes the device's completions and keeps them, until it has none or `most_kept` are kept. False without memory.
bool completions_gather(struct cq *cq, size_t most_kept);
// Has the next of the calls above refill this queue, or flush it.
void completions_note_moved(struct cq *cq, struct queue *queue);
