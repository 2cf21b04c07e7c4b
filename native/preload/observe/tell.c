#include "tell.h"

#include <arpa/inet.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon.h"
#include "json.h"
#include "own_limits.h"
#include "say.h"
#include "settings.h"
#include "wire.h"

#define MAX_FAILURES_REMEMBERED 16
// A program that tries again for ever must not flood the daemon.
#define REPEAT_MS 1000

static struct repeats {
	struct failure first;
	int64_t told_at_ms;
	uint64_t untold;
	bool has_line;
} remembered[MAX_FAILURES_REMEMBERED];
static size_t next_replaced;

static bool is_same_peer(const struct path *one, const struct path *other)
{
	return one->port == other->port && one->peer_lid == other->peer_lid &&
	       memcmp(one->peer_gid.raw, other->peer_gid.raw, sizeof(one->peer_gid.raw)) == 0;
}

// The tables must be locked.
static struct repeats *repeats_of(const struct failure *failure)
{
	for (struct repeats *each = remembered; each < remembered + MAX_FAILURES_REMEMBERED; each++)
		if (each->first.call && strcmp(each->first.call, failure->call) == 0 &&
		    each->first.device == failure->device && each->first.error == failure->error &&
		    each->first.met_quota == failure->met_quota && each->first.is_handled == failure->is_handled &&
		    each->first.status == failure->status && is_same_peer(&each->first.path, &failure->path) &&
		    memcmp(&each->first.asked, &failure->asked, sizeof(failure->asked)) == 0)
			return each;
	struct repeats *replaced = &remembered[next_replaced++ % MAX_FAILURES_REMEMBERED];

	*replaced = (struct repeats){.first = *failure, .told_at_ms = INT64_MIN};
	return replaced;
}

// How many to tell of now, which is 0 for a repeat that can wait.
static uint64_t count_in(const struct failure *failure)
{
	int64_t now = now_ms();
	uint64_t count = 0;

	tables_lock();
	struct repeats *repeats = repeats_of(failure);

	repeats->untold++;
	if (now >= repeats->told_at_ms + REPEAT_MS) {
		count = repeats->untold;
		repeats->untold = 0;
		repeats->told_at_ms = now;
	}
	tables_unlock();
	return count;
}

static bool is_first_line(const struct failure *failure)
{
	tables_lock();
	struct repeats *repeats = repeats_of(failure);
	bool is_first = !repeats->has_line;

	repeats->has_line = true;
	tables_unlock();
	return is_first;
}

static void write_path(const struct path *path, const char *peer_gid)
{
	struct stat network = {0};

	(void)stat("/proc/thread-self/ns/net", &network);
	wire_add("\"network_namespace\":%" PRIu64 ",\"path\":{\"port\":%u,\"peer_lid\":%u", (uint64_t)network.st_ino,
		 path->port, path->peer_lid);
	if (path->mtu)
		wire_add(",\"mtu\":%u", path->mtu);
	if (path->has_grh)
		wire_add(",\"gid_index\":%u,\"peer_gid\":\"%s\"", path->gid_index, peer_gid);
	wire_add("},");
}

// With no daemon. Libraries find out what a device can do by trying, so most errors are not worth a line.
static void describe(const struct failure *failure, const char *peer_gid, char line[MAX_LINE_BYTES])
{
	char peer[INET6_ADDRSTRLEN + sizeof(" to ")] = "", what[64];

	if (failure->path.has_grh)
		(void)snprintf(peer, sizeof(peer), " to %s", peer_gid);
	else if (failure->path.peer_lid)
		(void)snprintf(peer, sizeof(peer), " to LID %u", failure->path.peer_lid);
	if (failure->status)
		(void)snprintf(what, sizeof(what), "a completion with status %d", failure->status);
	else
		(void)snprintf(what, sizeof(what), "%s", strerror(failure->error));
	bool is_want = failure->error == ENOMEM || failure->error == EAGAIN || failure->error == EMFILE;

	if (failure->is_handled || failure->status == IBV_WC_WR_FLUSH_ERR || !(is_want || failure->status || peer[0]))
		return;
	(void)snprintf(line, MAX_LINE_BYTES, "%s failed on %s%s (%s), and the daemon could not be asked why (%s: %s).",
		       failure->status ? "a request" : failure->call, failure->device->name, peer, what,
		       settings()->socket.sun_path, strerror(daemon_why_away() ? daemon_why_away() : EPROTO));
}

// The line stays empty if the failure is of no account.
static void explain(const struct failure *failure, uint64_t count, char line[MAX_LINE_BYTES])
{
	const char *reply = NULL;
	char peer_gid[INET6_ADDRSTRLEN] = "";

	inet_ntop(AF_INET6, failure->path.peer_gid.raw, peer_gid, sizeof(peer_gid));
	daemon_meet();
	if (daemon_begin("RunFailed")) {
		wire_add("\"call\":\"%s\",\"device\":\"%s\",\"errno\":%d,\"count\":%" PRIu64 ",\"size_bytes\":%" PRIu64
			 ",\"met_quota\":%s,\"elastic\":%s,",
			 failure->call, failure->device->name, failure->error, count, failure->size_bytes,
			 wire_flag(failure->met_quota), wire_flag(failure->could_be_elastic));
		wire_add("\"address\":%" PRIuPTR ",\"status\":%u,", (uintptr_t)failure->address, failure->status);
		if (failure->path.port)
			write_path(&failure->path, peer_gid);
		wire_add("\"handled\":%s,\"mapping_bytes\":%" PRIu64 ",", wire_flag(failure->is_handled),
			 failure->mapping_bytes);
		own_limits_write(failure->error == ENOMEM);
		accounting_write_caps(&failure->asked);
		reply = daemon_call();
		json_text(json_member(reply, "line"), line, MAX_LINE_BYTES);
		daemon_end();
	}
	if (!reply)
		describe(failure, peer_gid, line);
}

void tell_failure(struct failure failure)
{
	char line[MAX_LINE_BYTES] = "";
	int saved_errno = errno;
	uint64_t count = failure.device ? count_in(&failure) : 0;

	if (count)
		explain(&failure, count, line);
	if (line[0] && is_first_line(&failure))
		say("%s", line);
	errno = saved_errno;
}
