#include "plans.h"

#include <dlfcn.h>
#include <string.h>
#include <sys/param.h>

#include "defaults.h"
#include "observe/daemon.h"
#include "observe/json.h"
#include "observe/settings.h"
#include "observe/wire.h"

#define MAX_PLANS_KEPT 32
// So that sums of prices cannot overflow.
#define MAX_PRICE_BYTES (UINT64_C(1) << 50)
// Where inline data is copied, the device is still asked for this much, which costs it little.
#define KEPT_INLINE_BYTES 64
// A library that searches for the limit of a driver that ignores the ask must find one.
#define MAX_AUTOMATIC_INLINE_BYTES 4096

static struct kept_plan {
	struct device *device;
	struct ibv_qp_cap asked;
	bool can_be_elastic, has_prices;
	unsigned int meetings;
	struct plan plan;
} kept[MAX_PLANS_KEPT];
static size_t next_replaced;

bool rung_is_elastic(const struct rung *rung, const struct ibv_qp_cap *asked)
{
	return rung->send_wr < asked->max_send_wr || rung->recv_wr < asked->max_recv_wr ||
	       rung->inline_bytes < asked->max_inline_data;
}

// What to ask the device for. UNKNOWN if no rung can help, since the depth is not what it would refuse.
static uint32_t inline_for(const struct limits *limits, const struct ibv_qp_cap *asked, uint32_t most_copied_bytes)
{
	uint32_t wanted = asked->max_inline_data;

	if (!limits->may_cut || MAX(asked->max_send_sge, asked->max_recv_sge) > limits->sge)
		return UNKNOWN;
	if (limits->inline_bytes == UNKNOWN)
		return wanted <= most_copied_bytes && asked->max_send_wr ? 0 : wanted;
	if (wanted <= limits->inline_bytes || !asked->max_send_wr)
		return wanted;
	if (wanted <= MAX(most_copied_bytes, limits->driver.ignores_inline ? MAX_AUTOMATIC_INLINE_BYTES : 0U))
		return MIN(limits->inline_bytes, KEPT_INLINE_BYTES);
	return limits->driver.ignores_inline ? wanted : UNKNOWN;
}

static void add_rung(struct plan *plan, struct rung rung)
{
	for (const struct rung *each = plan->rungs; each < plan->rungs + plan->count; each++)
		if (each->send_wr == rung.send_wr && each->recv_wr == rung.recv_wr &&
		    each->inline_bytes == rung.inline_bytes)
			return;
	plan->rungs[plan->count++] = rung;
}

void plan_rungs(struct plan *plan, const struct ibv_qp_cap *asked, uint32_t max_depth, uint32_t most_copied_bytes)
{
	const struct limits *limits = &plan->limits;
	uint32_t most = max_depth ? max_depth : UNKNOWN;
	struct rung whole = {asked->max_send_wr, asked->max_recv_wr, asked->max_inline_data, 0};
	struct rung rung = {MIN(MIN(whole.send_wr, limits->send_wr), most),
			    MIN(MIN(whole.recv_wr, limits->recv_wr), most),
			    inline_for(limits, asked, most_copied_bytes), 0};
	// The device would take these as asked, so trying that first would leave it at that.
	bool is_deliberate = MAX(whole.send_wr, whole.recv_wr) > most ||
			     (limits->driver.ignores_inline && rung.inline_bytes < whole.inline_bytes);

	plan->count = 0;
	if (!is_deliberate)
		add_rung(plan, whole);
	// Sends come first: one that waits in a backlog is only late, but for a receive the peer must try again.
	while (rung.inline_bytes != UNKNOWN && plan->count < MAX_RUNGS - 1) {
		add_rung(plan, rung);
		if (rung.send_wr / 2 >= limits->min_send_wr)
			rung.send_wr /= 2;
		else if (rung.recv_wr / 2 >= limits->min_recv_wr)
			rung.recv_wr /= 2;
		else
			break;
	}
	add_rung(plan, whole);
}

static void read_limit(const char *reply, const char *name, uint32_t *limit)
{
	uint64_t value = json_number(json_member(reply, name));

	*limit = value && value < UNKNOWN ? (uint32_t)value : *limit;
}

void plan_read_limits(const char *reply, struct limits *limits)
{
	if (!reply)
		return;
	limits->may_cut &= json_is_true(json_member(reply, "may_cut"));
	read_limit(reply, "min_send_wr", &limits->min_send_wr);
	read_limit(reply, "min_recv_wr", &limits->min_recv_wr);
	if (!json_is_true(json_member(reply, "probed")))
		return;
	read_limit(reply, "max_send_wr", &limits->send_wr);
	read_limit(reply, "max_recv_wr", &limits->recv_wr);
	read_limit(reply, "max_sge", &limits->sge);
	limits->inline_bytes = (uint32_t)MIN(json_number(json_member(reply, "max_inline")), UNKNOWN);
	limits->driver = (struct driver){json_is_true(json_member(reply, "software")),
					 json_is_true(json_member(reply, "can_resize_cq")),
					 json_is_true(json_member(reply, "flush_gives_event")),
					 json_is_true(json_member(reply, "ignores_inline"))};
}

void plan_read_prices(const char *reply, struct plan *plan)
{
	for (size_t at = 0; at < plan->count; at++)
		plan->rungs[at].price_bytes =
			MIN(json_number(json_item(json_member(reply, "prices"), at)), MAX_PRICE_BYTES);
}

// The provider is known by the name of the file that has its code.
static struct driver driver_of(const struct context *context)
{
	Dl_info code;
	const char *path = dladdr((void *)context->ops.poll_cq, &code) ? code.dli_fname : "";
	const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
	const struct provider *provider = PROVIDERS;

	while (strncmp(name, provider->prefix, strlen(provider->prefix)) != 0)
		provider++;
	return provider->driver;
}

static struct limits own_limits_of(const struct context *context, bool can_be_elastic)
{
	// iWARP's peers do not try again for a receive that is late.
	struct limits limits = {can_be_elastic && context->verbs->device->transport_type == IBV_TRANSPORT_IB,
				UNKNOWN,
				UNKNOWN,
				UNKNOWN,
				UNKNOWN,
				MIN_SEND_WR,
				MIN_RECV_WR,
				driver_of(context)};
	struct ibv_device_attr device;

	if (limits.may_cut && real(context->verbs)->ibv_query_device(context->verbs, &device) == 0 &&
	    device.max_qp_wr > 0) {
		limits.send_wr = limits.recv_wr = (uint32_t)device.max_qp_wr;
		limits.sge = (uint32_t)device.max_sge;
	}
	limits.inline_bytes = limits.driver.ignores_inline ? 0 : UNKNOWN;
	return limits;
}

static bool begin(const char *method, const struct kept_plan *wanted)
{
	if (!daemon_begin(method))
		return false;
	wire_add("\"device\":\"%s\",", wanted->device->name);
	accounting_write_caps(&wanted->asked);
	return true;
}

// False if it may be another the next time.
static bool work_out(const struct context *context, struct kept_plan *wanted)
{
	struct plan *plan = &wanted->plan;
	bool is_lasting = true;

	plan->limits = own_limits_of(context, wanted->can_be_elastic);
	if (begin("RunLimits", wanted)) {
		const char *reply = daemon_call();

		plan_read_limits(reply, &plan->limits);
		is_lasting = json_is_true(json_member(reply, "lasting"));
		daemon_end();
	}
	plan_rungs(plan, &wanted->asked, settings()->max_depth, settings()->inline_bytes);
	if (wanted->has_prices && begin("RunPrices", wanted)) {
		wire_add(",\"rungs\":[");
		for (const struct rung *each = plan->rungs; each < plan->rungs + plan->count; each++)
			wire_add("%s{\"send_wr\":%u,\"recv_wr\":%u,\"inline\":%u}", each > plan->rungs ? "," : "",
				 each->send_wr, each->recv_wr, each->inline_bytes);
		wire_add("]");
		const char *reply = daemon_call();

		plan_read_prices(reply, plan);
		is_lasting &= reply != NULL;
		daemon_end();
	}
	return is_lasting;
}

static bool recall(struct kept_plan *wanted)
{
	bool is_found = false;

	tables_lock();
	for (const struct kept_plan *each = kept; !is_found && each < kept + MAX_PLANS_KEPT; each++) {
		is_found = each->device == wanted->device && each->can_be_elastic == wanted->can_be_elastic &&
			   each->has_prices == wanted->has_prices && each->meetings == wanted->meetings &&
			   memcmp(&each->asked, &wanted->asked, sizeof(each->asked)) == 0;
		if (is_found)
			wanted->plan = each->plan;
	}
	tables_unlock();
	return is_found;
}

void plan_for(const struct context *context, const struct ibv_qp_cap *asked, bool can_be_elastic, struct plan *plan)
{
	daemon_meet();
	struct kept_plan wanted = {context->device, *asked, can_be_elastic, accounting_is_limited(),
				   .meetings = daemon_meetings()};

	if (!recall(&wanted) && work_out(context, &wanted)) {
		tables_lock();
		kept[next_replaced++ % MAX_PLANS_KEPT] = wanted;
		tables_unlock();
	}
	*plan = wanted.plan;
}
