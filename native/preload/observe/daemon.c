#include "daemon.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/resource.h>

#include "json.h"
#include "say.h"
#include "settings.h"
#include "wire.h"

#define PROTOCOL_VERSION 2
#define PROGRAM_TIMEOUT_MS 3000
#define THREAD_TIMEOUT_MS 30000
// The daemon waits three times this long for spare amounts to come back, before it refuses anybody.
#define BATCH_US 200000
// After the daemon has gone, the pause between tries doubles up to the last. Then only news leads to another.
#define FIRST_RETRY_MS 125
#define LAST_RETRY_MS 256000
#define MAX_BATCHES_AT_ONCE 1024

static pthread_mutex_t meeting = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool has_met;
static atomic_int why_away = ENOTCONN;
static atomic_uint meetings;
static int64_t run_id;

// The rest, and the wire, belong to whoever has the turn.
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static bool is_joined;
static int cancel_state;

static bool is_absent(int error)
{
	return error == ENOENT || error == ECONNREFUSED;
}

// A daemon that is restarting hangs up, and that is no news for the program's owner.
static void note_away(int error)
{
	static atomic_bool has_said;

	why_away = error;
	if (!is_absent(error) && error != ECONNRESET && error != EPIPE && error != EBADF &&
	    !atomic_exchange(&has_said, true))
		say("the daemon cannot be used just now (%s: %s), so no quota holds and nothing is recorded until it "
		    "can.",
		    settings()->socket.sun_path, strerror(error));
}

// The daemon frees what it had of us when the socket closes, so there is one way back from every failure.
static void hang_up(int error)
{
	note_away(error);
	is_joined = false;
	wire_close();
	accounting_start_over(false);
}

// NULL also for a reply that is an error, which ends nothing.
static const char *call(int timeout_ms)
{
	const char *reply = NULL;
	int error = wire_call(timeout_ms, &reply);

	if (error)
		hang_up(error);
	return error ? NULL : reply;
}

static void join(int timeout_ms)
{
	bool was_open = wire_is_open();
	int error = was_open ? 0 : wire_open();

	if (error) {
		hang_up(error);
		return;
	}
	accounting_start_over(was_open);
	wire_begin("RunJoin");
	wire_add("\"version\":%d,\"run\":%" PRId64, PROTOCOL_VERSION, run_id);
	const char *reply = call(timeout_ms);

	is_joined = reply;
	if (is_joined) {
		accounting_read_lease(reply, false);
		wire_watch(&accounting_changed);
		meetings++;
		why_away = 0;
	} else if (wire_is_open()) {
		hang_up(EPROTO);
	}
}

// The need goes with the last batch, so that the daemon judges it on all that we hold.
static const char *report_batches(struct amount need, bool is_optional, int timeout_ms)
{
	bool has_need = need.qps || need.bytes;

	for (int batches = 1;; batches++) {
		wire_begin("RunReport");
		bool is_last = accounting_write_report(!has_need) || batches == MAX_BATCHES_AT_ONCE;

		if (is_last)
			wire_add(",\"need\":{\"qps\":%" PRIu64 ",\"size_bytes\":%" PRIu64 "},\"optional\":%s", need.qps,
				 need.bytes, wire_flag(is_optional));
		const char *reply = call(timeout_ms);

		accounting_read_lease(reply, is_last && has_need);
		if (is_last || !reply)
			return reply;
	}
}

// After an error it is not known what the daemon has of us, so it is told everything once more.
static const char *report(struct amount need, bool is_optional, int timeout_ms)
{
	const char *reply = report_batches(need, is_optional, timeout_ms);

	if (!reply && is_joined)
		join(timeout_ms);
	if (!reply && is_joined)
		reply = report_batches(need, is_optional, timeout_ms);
	if (!reply && is_joined)
		hang_up(EPROTO);
	return reply;
}

// It sleeps until there is news, or the daemon hangs up.
static void *keep_in_touch(void *unused)
{
	for (int retry_ms = is_absent(why_away) ? LAST_RETRY_MS + 1 : FIRST_RETRY_MS;;) {
		if (alarm_wait(&accounting_changed, why_away && retry_ms <= LAST_RETRY_MS ? retry_ms : FOR_EVER)) {
			sleep_us(BATCH_US);
			alarm_wait(&accounting_changed, 0);
		} else {
			retry_ms *= 2;
		}
		pthread_mutex_lock(&turn);
		if (!is_joined || !wire_is_open()) {
			why_away = why_away ? why_away : ECONNRESET;
			join(THREAD_TIMEOUT_MS);
		}
		if (is_joined && report((struct amount){0}, false, THREAD_TIMEOUT_MS)) {
			why_away = 0;
			retry_ms = FIRST_RETRY_MS;
		}
		pthread_mutex_unlock(&turn);
	}
	return unused;
}

// The child is a holder of its own, if it makes anything.
static void in_child(void)
{
	pthread_mutex_init(&meeting, NULL);
	pthread_mutex_init(&turn, NULL);
	alarm_init(&accounting_changed);
	has_met = is_joined = false;
	why_away = why_away == ETIMEDOUT ? ETIMEDOUT : ENOTCONN;
	wire_leave_to_parent();
	accounting_empty_in_child();
}

static void set_up(void)
{
	struct rlimit memlock;

	if (getrlimit(RLIMIT_MEMLOCK, &memlock) == 0)
		setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){memlock.rlim_max, memlock.rlim_max});
	alarm_init(&accounting_changed);
	pthread_atfork(NULL, NULL, in_child);
}

void daemon_meet(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (has_met)
		return;
	int saved_errno = errno, state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	pthread_once(&once, set_up);
	pthread_mutex_lock(&meeting);
	if (!has_met) {
		run_id = now_ms();
		pthread_mutex_lock(&turn);
		if (why_away != ETIMEDOUT)
			join(PROGRAM_TIMEOUT_MS);
		pthread_mutex_unlock(&turn);
		// Without it, the daemon is told only when the program has something to ask.
		thread_start(keep_in_touch, NULL, "rdmad-report");
		has_met = true;
	}
	pthread_mutex_unlock(&meeting);
	pthread_setcancelstate(state, NULL);
	errno = saved_errno;
}

int daemon_why_away(void)
{
	return why_away;
}

unsigned int daemon_meetings(void)
{
	return meetings;
}

static bool take_turn(void)
{
	struct timespec until = time_after(CLOCK_REALTIME, PROGRAM_TIMEOUT_MS);

	if (why_away)
		return false;
	if (pthread_mutex_timedlock(&turn, &until)) {
		note_away(ETIMEDOUT);
		alarm_ring(&accounting_changed);
		return false;
	}
	if (why_away) {
		pthread_mutex_unlock(&turn);
		return false;
	}
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	return true;
}

bool daemon_begin(const char *method)
{
	if (!take_turn())
		return false;
	wire_begin(method);
	return true;
}

const char *daemon_call(void)
{
	return call(PROGRAM_TIMEOUT_MS);
}

void daemon_end(void)
{
	int state = cancel_state;

	if (why_away)
		alarm_ring(&accounting_changed);
	pthread_mutex_unlock(&turn);
	pthread_setcancelstate(state, NULL);
}

bool daemon_lease(struct amount need, bool is_optional)
{
	daemon_meet();
	if (accounting_take(need))
		return true;
	if (!take_turn()) {
		accounting_take_anyway(need);
		return true;
	}
	// Another thread may have leased more meanwhile.
	bool is_allowed = accounting_take(need);

	if (!is_allowed) {
		is_allowed = !json_is_true(json_member(report(need, is_optional, PROGRAM_TIMEOUT_MS), "refused"));
		if (is_allowed)
			accounting_take_anyway(need);
	}
	daemon_end();
	return is_allowed;
}

void daemon_report_now(void)
{
	if (take_turn()) {
		report((struct amount){0}, false, PROGRAM_TIMEOUT_MS);
		daemon_end();
	}
}
