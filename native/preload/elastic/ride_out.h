// --ride-out: has a connection outlast a time in which its packets are lost.
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

bool ride_out_applies(const struct ibv_qp *qp);
// The real ibv_modify_qp. If the flag applies, it lengthens the timeout in `attr`, and tries again after ETIMEDOUT.
int ride_out_modify(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask);
