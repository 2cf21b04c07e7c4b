// A thread that keeps backlogs moving while the program does not poll.
#pragma once

#include "cq.h"

// False if there can be no thread.
bool progress_start(void);
// A queue on this CQ has a backlog. For these two, the CQ's lock must not be held.
void progress_watch(struct cq *cq);
void progress_unwatch(struct cq *cq);
