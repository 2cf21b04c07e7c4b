#include "ladder.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "data_path.h"
#include "observe/daemon.h"
#include "observe/real.h"
#include "observe/say.h"
#include "observe/settings.h"
#include "observe/tell.h"
#include "plans.h"
#include "progress.h"
#include "qp.h"

// Any number of receives may come from an SRQ.
#define DEPTH_OF_SRQ (INT64_C(1) << 32)

enum { CUT_SENDS = 1, CUT_RECEIVES = 2, CUT_INLINE = 4 };

struct order {
	struct context *context;
	struct ibv_pd *pd;
	struct ibv_qp_init_attr *wanted;
	struct ibv_qp_init_attr_ex *extended; // The same, if it came by the extended call.
	struct plan plan;
	struct made_qp made;
	uint64_t mapping_bytes; // Of a backlog for which there was no address space.
};

static bool can_be_elastic(const struct order *order)
{
	const struct ibv_qp_init_attr *wanted = order->wanted;
	const char *single_threaded = getenv("MLX5_SINGLE_THREADED");

	return is_diverted(order->context) && !order->extended && wanted->qp_type == IBV_QPT_RC &&
	       object_find(order->pd, KIND_PD) && cq_of(wanted->send_cq) && cq_of(wanted->recv_cq) &&
	       !(single_threaded && strcmp(single_threaded, "1") == 0);
}

// Not yet in the table. NULL if there is no memory.
static struct qp *new_record(const struct order *order, const struct ibv_qp *verbs, int64_t send_depth,
			     int64_t recv_depth)
{
	struct qp *qp = malloc(sizeof(*qp));

	if (!qp)
		return NULL;
	*qp = (struct qp){
		{KIND_QP, .forget = qp_forget}, order->context, .asked = order->made.asked, .asked_rnr_timer = -1};
	qp->sides[SEND] = (struct side){cq_of(verbs->send_cq), send_depth, NULL};
	qp->sides[RECEIVE] = (struct side){cq_of(verbs->recv_cq), verbs->srq ? DEPTH_OF_SRQ : recv_depth, NULL};
	for (int direction = 0; direction < DIRECTIONS; direction++)
		cq_count_queue(qp->sides[direction].cq, qp->sides[direction].depth, 1);
	return qp;
}

// It is made even if we cannot keep track of it.
static struct ibv_qp *make_as_asked(const struct order *order, struct qp **record)
{
	struct ibv_qp *verbs = order->extended ? order->context->create_qp_ex(order->context->verbs, order->extended)
					       : real(order->context->verbs)->ibv_create_qp(order->pd, order->wanted);

	*record =
		verbs ? new_record(order, verbs, order->wanted->cap.max_send_wr, order->wanted->cap.max_recv_wr) : NULL;
	if (*record && !object_add(&(*record)->object, verbs, order->context->family)) {
		qp_free(*record);
		*record = NULL;
	}
	return verbs;
}

static bool add_queue(struct order *order, struct ibv_qp *verbs, struct side *side, bool is_send,
		      struct queue_sizes sizes)
{
	struct queue *queue = queue_new(verbs, &order->context->ops, is_send, sizes, &order->mapping_bytes);

	if (!queue)
		return false;
	queue->signals_all |= order->wanted->sq_sig_all != 0;
	queue->driver = order->plan.limits.driver;
	if (cq_attach(side->cq, queue))
		side->queue = queue;
	else
		queue_free(queue);
	return side->queue;
}

static struct ibv_qp *make_elastic(struct order *order, struct qp **record)
{
	const struct ibv_qp_cap *asked = &order->made.asked;
	const struct rung *rung = &order->made.rung;
	bool copies = rung->inline_bytes < asked->max_inline_data;
	bool cuts_sends = copies || rung->send_wr < asked->max_send_wr,
	     cuts_receives = rung->recv_wr < asked->max_recv_wr;
	struct ibv_qp_init_attr given = *order->wanted;

	given.cap = (struct ibv_qp_cap){rung->send_wr, rung->recv_wr, MAX(asked->max_send_sge, copies),
					asked->max_recv_sge, rung->inline_bytes};
	// The thread comes first, as the QP may take the last of the memory.
	errno = progress_start() ? 0 : ENOMEM;
	struct ibv_qp *verbs = errno ? NULL : real(order->context->verbs)->ibv_create_qp(order->pd, &given);

	if (!verbs)
		return NULL;
	// Programs lean on the inline room that drivers add, so that is allowed though it is not shown.
	uint32_t device_inline = copies ? rung->inline_bytes : MAX(given.cap.max_inline_data, asked->max_inline_data);
	struct queue_sizes sends = {asked->max_send_wr, rung->send_wr, MAX(given.cap.max_send_sge, asked->max_send_sge),
				    MAX(device_inline, asked->max_inline_data), device_inline};
	struct queue_sizes receives = {asked->max_recv_wr, rung->recv_wr,
				       MAX(given.cap.max_recv_sge, asked->max_recv_sge), 0, 0};
	struct qp *qp = new_record(order, verbs, cuts_sends ? rung->send_wr : given.cap.max_send_wr,
				   cuts_receives ? rung->recv_wr : given.cap.max_recv_wr);

	if (qp && (!cuts_sends || add_queue(order, verbs, &qp->sides[SEND], true, sends)) &&
	    (!cuts_receives || add_queue(order, verbs, &qp->sides[RECEIVE], false, receives)) &&
	    object_add(&qp->object, verbs, order->context->family)) {
		*record = qp;
		return verbs;
	}
	if (qp)
		qp_free(qp);
	real(order->context->verbs)->ibv_destroy_qp(verbs);
	errno = ENOMEM;
	return NULL;
}

// Once for each way in which QPs are cut.
static void tell_cut(const struct made_qp *made)
{
	static atomic_uint told;
	const struct ibv_qp_cap *asked = &made->asked;
	const struct rung *rung = &made->rung;
	unsigned int cuts = (rung->send_wr < asked->max_send_wr ? CUT_SENDS : 0) |
			    (rung->recv_wr < asked->max_recv_wr ? CUT_RECEIVES : 0) |
			    (rung->inline_bytes < asked->max_inline_data ? CUT_INLINE : 0);
	const char *why = cuts == CUT_INLINE ? "its driver has no inline data" : "--max-depth";
	char copies[80] = "";
	int saved_errno = errno;

	if (!(cuts & ~atomic_fetch_or(&told, cuts)))
		return;
	// A short program may be gone before the next batch, and the kernel's refusals would then pass for its death.
	daemon_report_now();
	if (made->error || made->met_quota)
		why = made->error ? strerror(made->error) : "a quota";
	if (cuts & CUT_INLINE)
		(void)snprintf(copies, sizeof(copies), " Inline data of over %u bytes is copied.", rung->inline_bytes);
	say("a QP of %u/%u on %s is elastic (%s): the device has %u/%u, and the program sees all that it asked "
	    "for.%s%s",
	    asked->max_send_wr, asked->max_recv_wr, made->device->name, why, rung->send_wr, rung->recv_wr, copies,
	    cuts & CUT_RECEIVES ? " Receives are cut, so its peer must retry for ever (rnr_retry 7)." : "");
	errno = saved_errno;
}

static void tell_if_not_rehearsed(const struct made_qp *made)
{
	static atomic_bool has_told;
	uint32_t most = settings()->max_depth;

	if (most && (made->asked.max_send_wr > most || made->asked.max_recv_wr > most) &&
	    !atomic_exchange(&has_told, true))
		say("a QP of %u/%u on %s cannot be elastic, so --max-depth leaves it as it is.",
		    made->asked.max_send_wr, made->asked.max_recv_wr, made->device->name);
}

static bool has_cheaper_rung(const struct plan *plan, size_t at)
{
	for (size_t later = at + 1; later < plan->count; later++)
		if (plan->rungs[later].price_bytes < plan->rungs[at].price_bytes)
			return true;
	return false;
}

// On a failure errno says why. Some providers leave it at 0.
static struct ibv_qp *try_rung(struct order *order, size_t at)
{
	struct made_qp *made = &order->made;
	struct amount price = {1, order->plan.rungs[at].price_bytes};
	struct qp *record = NULL;

	made->rung = order->plan.rungs[at];
	bool is_elastic = rung_is_elastic(&made->rung, &made->asked);

	if (!daemon_lease(price, is_elastic && has_cheaper_rung(&order->plan, at))) {
		made->met_quota = true;
		errno = ENOMEM;
		return NULL;
	}
	errno = 0;
	struct ibv_qp *verbs = is_elastic ? make_elastic(order, &record) : make_as_asked(order, &record);

	if (!verbs && !made->error)
		made->error = errno ? errno : EINVAL;
	if (record)
		record->booked = accounting_add_qp(made);
	else
		accounting_give_back(price);
	if (verbs && is_elastic)
		tell_cut(made);
	else if (verbs && order->wanted->qp_type == IBV_QPT_RC)
		tell_if_not_rehearsed(made);
	return verbs;
}

static struct ibv_qp *create(struct order *order)
{
	struct ibv_qp_cap as_given = order->wanted->cap;
	struct made_qp *made = &order->made;
	bool could_be_elastic = can_be_elastic(order);
	int saved_errno = errno;

	*made = (struct made_qp){order->context->device, .asked = as_given};
	if (order->wanted->srq)
		made->asked.max_recv_wr = made->asked.max_recv_sge = 0; // They mean nothing then.
	plan_for(order->context, &made->asked, could_be_elastic, &order->plan);
	for (size_t at = 0; at < order->plan.count; at++) {
		struct ibv_qp *verbs = try_rung(order, at);

		if (verbs) {
			errno = saved_errno;
			return verbs;
		}
		order->wanted->cap = as_given; // A provider may write to them, and then fail.
		if (errno && errno != ENOMEM && errno != EINVAL)
			break; // Smaller queues cannot cure it.
	}
	// The device would have taken a smaller one, so what it said of the first is not the cause.
	int error = made->error && !order->mapping_bytes ? made->error : ENOMEM;

	tell_failure((struct failure){"ibv_create_qp", made->device, error, made->asked,
				      .met_quota = !made->error && made->met_quota, could_be_elastic,
				      .mapping_bytes = order->mapping_bytes});
	errno = error;
	return NULL;
}

EXPORTED struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	struct order order = {context_of(pd->context), pd, .wanted = qp_init_attr};

	return order.context ? create(&order) : real(pd->context)->ibv_create_qp(pd, qp_init_attr);
}

struct ibv_qp *ladder_create_qp_ex(struct ibv_context *verbs, struct ibv_qp_init_attr_ex *wanted)
{
	struct context *context = context_of(verbs);

	if (!context) { // It has been closed.
		errno = EINVAL;
		return NULL;
	}
	// The extended struct begins as the classic one does.
	return create(&(struct order){context, NULL, (struct ibv_qp_init_attr *)wanted, .extended = wanted});
}
