// Makes QPs: each rung is tried in turn, against the quotas and then the device.
#pragma once

#include <infiniband/verbs.h>

struct ibv_qp *ladder_create_qp_ex(struct ibv_context *verbs, struct ibv_qp_init_attr_ex *wanted);
