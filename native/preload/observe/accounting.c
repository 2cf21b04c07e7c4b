#include "accounting.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "json.h"
#include "wire.h"

// A report with all of these fits in one message, and the daemon takes as many.
#define MAX_DEVICES 256
#define MAX_MADE_IN_REPORT 128
#define MAX_GONE_IN_REPORT 1024

struct booked_qp {
	struct made_qp made;
	uint64_t serial;
	unsigned int forks;
	bool is_reported;
	TAILQ_ENTRY(booked_qp) link;
};

TAILQ_HEAD(booked_qps, booked_qp);

struct alarm accounting_changed;

static struct device devices[MAX_DEVICES];
static struct booked_qps unreported = TAILQ_HEAD_INITIALIZER(unreported);
static struct booked_qps reported = TAILQ_HEAD_INITIALIZER(reported);
static struct booked_qps gone = TAILQ_HEAD_INITIALIZER(gone);
static struct amount spare, most_spare, promised;
static bool is_limited, is_spare_in_use;
static uint64_t last_serial;

struct device *accounting_device(const char *name)
{
	struct device wanted = {0}, *found = NULL;

	for (size_t at = 0; name[at] && at + 1 < sizeof(wanted.name); at++)
		wanted.name[at] =
			*(isascii(name[at]) && isgraph(name[at]) && !strchr("\"\\", name[at]) ? &name[at] : "?");
	tables_lock();
	for (struct device *each = devices; !found && each < devices + MAX_DEVICES; each++) {
		if (!each->name[0])
			*each = wanted;
		if (strcmp(each->name, wanted.name) == 0)
			found = each;
	}
	tables_unlock();
	return found;
}

static void add(struct amount *sum, struct amount more)
{
	sum->qps += more.qps;
	sum->bytes += more.bytes;
}

static void subtract(struct amount *sum, struct amount less)
{
	sum->qps -= less.qps;
	sum->bytes -= less.bytes;
}

static struct amount price_of(const struct booked_qp *qp)
{
	return (struct amount){1, qp->made.rung.price_bytes};
}

static void unlock_and_ring(void)
{
	tables_unlock();
	alarm_ring(&accounting_changed);
}

bool accounting_take(struct amount need)
{
	tables_lock();
	bool is_enough = !is_limited || (need.qps <= spare.qps && need.bytes <= spare.bytes);

	if (is_enough)
		add(&promised, need);
	if (is_enough && is_limited)
		subtract(&spare, need);
	is_spare_in_use = true;
	tables_unlock();
	return is_enough;
}

void accounting_take_anyway(struct amount need)
{
	tables_lock();
	add(&promised, need);
	tables_unlock();
}

void accounting_give_back(struct amount taken)
{
	tables_lock();
	subtract(&promised, taken);
	add(&spare, taken);
	unlock_and_ring();
}

struct booked_qp *accounting_add_qp(const struct made_qp *made)
{
	struct booked_qp *qp = malloc(sizeof(*qp));

	if (!qp) {
		accounting_give_back((struct amount){1, made->rung.price_bytes});
		return NULL;
	}
	tables_lock();
	*qp = (struct booked_qp){.made = *made, .serial = ++last_serial, .forks = fork_count()};
	TAILQ_INSERT_TAIL(&unreported, qp, link);
	unlock_and_ring();
	return qp;
}

void accounting_remove_qp(struct booked_qp *qp)
{
	tables_lock();
	if (!qp || qp->forks != fork_count()) {
		free(qp);
	} else if (qp->is_reported) {
		add(&spare, price_of(qp));
		TAILQ_REMOVE(&reported, qp, link);
		TAILQ_INSERT_TAIL(&gone, qp, link);
	} else {
		add(&spare, price_of(qp));
		subtract(&promised, price_of(qp));
		TAILQ_REMOVE(&unreported, qp, link);
		free(qp);
	}
	unlock_and_ring();
}

struct booked_region accounting_add_region(struct device *device, uint64_t bytes)
{
	tables_lock();
	struct booked_region region = {device, bytes, fork_count()};

	// Every report has the devices' sums.
	promised.bytes -= bytes;
	device->regions++;
	device->region_bytes += bytes;
	unlock_and_ring();
	return region;
}

void accounting_remove_region(struct booked_region region)
{
	tables_lock();
	if (region.forks == fork_count()) {
		spare.bytes += region.bytes;
		region.device->regions--;
		region.device->region_bytes -= region.bytes;
	}
	unlock_and_ring();
}

void accounting_write_caps(const struct ibv_qp_cap *caps)
{
	wire_add("\"asked\":{\"send_wr\":%u,\"recv_wr\":%u,\"send_sge\":%u,\"recv_sge\":%u,\"inline\":%u}",
		 caps->max_send_wr, caps->max_recv_wr, caps->max_send_sge, caps->max_recv_sge, caps->max_inline_data);
}

static void write_made(const struct booked_qp *qp)
{
	const struct made_qp *made = &qp->made;

	wire_add("{\"serial\":%" PRIu64 ",\"device\":\"%s\",", qp->serial, made->device->name);
	accounting_write_caps(&made->asked);
	wire_add(",\"send_wr\":%u,\"recv_wr\":%u,\"inline\":%u,\"errno\":%d,\"met_quota\":%s}", made->rung.send_wr,
		 made->rung.recv_wr, made->rung.inline_bytes, made->error, wire_flag(made->met_quota));
}

bool accounting_write_report(bool may_keep_spare)
{
	const char *comma = "";

	tables_lock();
	wire_add("\"gone\":[");
	for (int count = 0; count < MAX_GONE_IN_REPORT && !TAILQ_EMPTY(&gone); count++) {
		struct booked_qp *qp = TAILQ_FIRST(&gone);

		TAILQ_REMOVE(&gone, qp, link); // NOLINT(clang-analyzer-unix.Malloc): it cannot follow the back pointer.
		wire_add("%s%" PRIu64, count ? "," : "", qp->serial);
		free(qp);
	}
	wire_add("],\"made\":[");
	for (int count = 0; count < MAX_MADE_IN_REPORT && !TAILQ_EMPTY(&unreported); count++) {
		struct booked_qp *qp = TAILQ_FIRST(&unreported);

		wire_add("%s", count ? "," : "");
		write_made(qp);
		qp->is_reported = true;
		subtract(&promised, price_of(qp));
		TAILQ_REMOVE(&unreported, qp, link);
		TAILQ_INSERT_TAIL(&reported, qp, link);
	}
	wire_add("],\"regions\":[");
	for (const struct device *each = devices; each < devices + MAX_DEVICES && each->name[0]; each++)
		if (each->regions) {
			wire_add("%s{\"device\":\"%s\",\"count\":%" PRIu64 ",\"size_bytes\":%" PRIu64 "}", comma,
				 each->name, each->regions, each->region_bytes);
			comma = ",";
		}
	// A busy program would otherwise have to wait for this report's answer, to make anything more.
	if (may_keep_spare && is_spare_in_use && is_limited)
		spare = (struct amount){MIN(spare.qps, most_spare.qps), MIN(spare.bytes, most_spare.bytes)};
	else
		spare = (struct amount){0};
	wire_add("],\"promised\":{\"qps\":%" PRIu64 ",\"size_bytes\":%" PRIu64 "}", promised.qps + spare.qps,
		 promised.bytes + spare.bytes);
	bool is_all = TAILQ_EMPTY(&gone) && TAILQ_EMPTY(&unreported), keeps_spare = spare.qps || spare.bytes;

	is_spare_in_use &= !is_all;
	tables_unlock();
	if (keeps_spare)
		alarm_ring(&accounting_changed);
	return is_all;
}

void accounting_read_lease(const char *reply, bool is_granted)
{
	if (!reply)
		return;
	tables_lock();
	is_limited = json_is_true(json_member(reply, "limited"));
	most_spare.qps = json_number(json_member(reply, "spare_qps"));
	most_spare.bytes = json_number(json_member(reply, "spare_bytes"));
	if (is_granted)
		add(&spare, most_spare);
	tables_unlock();
}

bool accounting_is_limited(void)
{
	tables_lock();
	bool has_quota = is_limited;

	tables_unlock();
	return has_quota;
}

void accounting_start_over(bool keeps_quota)
{
	tables_lock();
	for (struct booked_qp *qp = TAILQ_FIRST(&gone), *next; qp; qp = next) {
		next = TAILQ_NEXT(qp, link);
		free(qp);
	}
	TAILQ_INIT(&gone);
	for (struct booked_qp *qp = TAILQ_FIRST(&reported); qp; qp = TAILQ_NEXT(qp, link)) {
		qp->is_reported = false;
		add(&promised, price_of(qp));
	}
	TAILQ_CONCAT(&reported, &unreported, link);
	TAILQ_CONCAT(&unreported, &reported, link);
	spare = (struct amount){0};
	is_limited &= keeps_quota;
	tables_unlock();
}

void accounting_empty_in_child(void)
{
	TAILQ_INIT(&unreported);
	TAILQ_INIT(&reported);
	TAILQ_INIT(&gone);
	for (struct device *each = devices; each < devices + MAX_DEVICES && each->name[0]; each++)
		each->regions = each->region_bytes = 0;
	spare = promised = (struct amount){0};
	is_limited = false;
}
