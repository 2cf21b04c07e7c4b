// Extended CQs, which are polled through pointers of their own.
#pragma once

#include "context.h"

struct ibv_cq_ex *extended_cq_create(struct ibv_context *verbs, struct ibv_cq_init_attr_ex *wanted);
// Or any other that we have no record of.
int extended_cq_destroy(struct ibv_cq *verbs);
