#include "ride_out.h"

#include <errno.h>

#include "observe/real.h"
#include "observe/settings.h"
#include "observe/threads.h"

// A try lasts this long, times two to the power of `timeout`. A timeout of 0 is for ever.
#define TIMEOUT_UNIT_NS UINT64_C(4096)
#define MAX_TIMEOUT 31
#define RETRY_PAUSE_US 200000

bool ride_out_applies(const struct ibv_qp *qp)
{
	return settings()->ride_out_seconds && qp->qp_type == IBV_QPT_RC;
}

// The last retry must be sent after the outage has ended, so the wait that follows it does not count.
static void lengthen(struct ibv_qp_attr *attr, int mask)
{
	if (!(mask & IBV_QP_TIMEOUT) || !attr->timeout)
		return;
	if (mask & IBV_QP_RETRY_CNT && !attr->retry_cnt)
		attr->retry_cnt = 1;
	uint64_t retries = mask & IBV_QP_RETRY_CNT ? attr->retry_cnt : 1;

	while (attr->timeout < MAX_TIMEOUT &&
	       retries * (TIMEOUT_UNIT_NS << attr->timeout) < settings()->ride_out_seconds * UINT64_C(1000000000))
		attr->timeout++;
}

int ride_out_modify(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	int64_t give_up_at = ride_out_applies(qp) ? now_ms() + settings()->ride_out_seconds * INT64_C(1000) : 0;

	if (give_up_at)
		lengthen(attr, mask);
	for (;; sleep_us(RETRY_PAUSE_US)) {
		int error = real(qp->context)->ibv_modify_qp(qp, attr, mask);

		// That is the look-up of the peer's address.
		if (error != ETIMEDOUT || now_ms() >= give_up_at)
			return error;
	}
}
