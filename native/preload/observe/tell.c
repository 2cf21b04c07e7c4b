#include "tell.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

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

// The tables must be locked.
static struct repeats *repeats_of(const struct failure *failure)
{
	for (struct repeats *each = remembered; each < remembered + MAX_FAILURES_REMEMBERED; each++)
		if (each->first.call && strcmp(each->first.call, failure->call) == 0 &&
		    each->first.device == failure->device && each->first.error == failure->error &&
		    each->first.met_quota == failure->met_quota && each->first.is_handled == failure->is_handled &&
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

// The line stays empty if the call did not fail for want of something.
static void explain(const struct failure *failure, uint64_t count, char line[MAX_LINE_BYTES])
{
	const char *reply = NULL;

	daemon_meet();
	if (daemon_begin("RunFailed")) {
		wire_add("\"call\":\"%s\",\"device\":\"%s\",\"errno\":%d,\"count\":%" PRIu64 ",\"size_bytes\":%" PRIu64
			 ",\"met_quota\":%s,\"elastic\":%s,",
			 failure->call, failure->device->name, failure->error, count, failure->size_bytes,
			 wire_flag(failure->met_quota), wire_flag(failure->could_be_elastic));
		wire_add("\"address\":%" PRIuPTR ",", (uintptr_t)failure->address);
		wire_add("\"handled\":%s,\"mapping_bytes\":%" PRIu64 ",", wire_flag(failure->is_handled),
			 failure->mapping_bytes);
		own_limits_write(failure->error == ENOMEM);
		accounting_write_caps(&failure->asked);
		reply = daemon_call();
		json_text(json_member(reply, "line"), line, MAX_LINE_BYTES);
		daemon_end();
	}
	if (!reply && !failure->is_handled &&
	    (failure->error == ENOMEM || failure->error == EAGAIN || failure->error == EMFILE))
		(void)snprintf(line, MAX_LINE_BYTES,
			       "%s failed on %s (%s), and the daemon could not be asked why (%s: %s).", failure->call,
			       failure->device->name, strerror(failure->error), settings()->socket.sun_path,
			       strerror(daemon_why_away() ? daemon_why_away() : EPROTO));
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
