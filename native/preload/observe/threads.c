#include "threads.h"

#include <errno.h>
#include <link.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

// Small, since address space and locked memory may be just what the program is short of.
#define STACK_BYTES ((size_t)128 * 1024)
#define FORK_TIMEOUT_MS 1000
#define LOOK_FOR_OTHERS_US 1000000

static pthread_mutex_t tables = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool has_tables_for_fork;
static unsigned int forks;
static atomic_uint our_threads;
static pthread_key_t first_thread;
static atomic_bool first_thread_has_ended, is_looking_for_others;

void tables_lock(void)
{
	pthread_mutex_lock(&tables);
}

void tables_unlock(void)
{
	pthread_mutex_unlock(&tables);
}

bool lock_for_fork(pthread_mutex_t *lock)
{
	struct timespec until = time_after(CLOCK_REALTIME, FORK_TIMEOUT_MS);

	return pthread_mutex_timedlock(lock, &until) == 0;
}

unsigned int fork_count(void)
{
	return forks;
}

static void before_fork(void)
{
	has_tables_for_fork = lock_for_fork(&tables);
}

static void in_parent(void)
{
	if (has_tables_for_fork)
		tables_unlock();
}

static void in_child(void)
{
	in_parent();
	pthread_mutex_init(&tables, NULL);
	forks++;
	our_threads = 0;
	first_thread_has_ended = is_looking_for_others = false;
	pthread_setspecific(first_thread, &first_thread);
}

// A program may end with pthread_exit in every thread, and ours must not keep it alive then.
static void *exit_when_only_ours_are_left(void *unused)
{
	for (struct stat tasks;; sleep_us(LOOK_FOR_OTHERS_US))
		// The folder has two links, and one for each thread. The first thread stays listed.
		if (stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink == 2 + 1 + (nlink_t)our_threads)
			exit(0);
	return unused;
}

static bool start(void *(*body)(void *), void *argument, const char *name);

static void look_for_others_if_needed(void)
{
	if (first_thread_has_ended && our_threads && !atomic_exchange(&is_looking_for_others, true))
		start(exit_when_only_ours_are_left, NULL, "rdmad-exit");
}

static void on_end_of_first_thread(void *unused)
{
	(void)unused;
	first_thread_has_ended = true;
	look_for_others_if_needed();
}

// Its handlers are the first of ours, so the tables are locked last before a fork.
__attribute__((constructor)) static void set_up(void)
{
	pthread_atfork(before_fork, in_parent, in_child);
	if (pthread_key_create(&first_thread, on_end_of_first_thread) == 0)
		pthread_setspecific(first_thread, &first_thread);
}

static int add_thread_locals(struct dl_phdr_info *library, size_t size, void *sum_bytes)
{
	(void)size;
	for (int at = 0; at < library->dlpi_phnum; at++)
		if (library->dlpi_phdr[at].p_type == PT_TLS)
			*(size_t *)sum_bytes += library->dlpi_phdr[at].p_memsz;
	return 0;
}

static bool start(void *(*body)(void *), void *argument, const char *name)
{
	size_t stack_bytes = STACK_BYTES;
	pthread_attr_t attributes;
	sigset_t all, before;
	pthread_t thread;
	int cancel_state;

	// glibc takes every library's thread-local variables out of the stack.
	dl_iterate_phdr(add_thread_locals, &stack_bytes);
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, stack_bytes);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	int error = pthread_create(&thread, &attributes, body, argument);

	pthread_sigmask(SIG_SETMASK, &before, NULL);
	pthread_attr_destroy(&attributes);
	if (error)
		return false;
	our_threads++;
	// It writes a file, where the program's thread could be cancelled with our locks held.
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_setname_np(thread, name);
	pthread_setcancelstate(cancel_state, NULL);
	pthread_detach(thread);
	return true;
}

bool thread_start(void *(*body)(void *), void *argument, const char *name)
{
	bool has_started = start(body, argument, name);

	look_for_others_if_needed();
	return has_started;
}

void thread_is_ending(void)
{
	our_threads--;
}

int64_t now_ms(void)
{
	struct timespec now = time_after(CLOCK_MONOTONIC, 0);

	return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void sleep_us(long microseconds)
{
	nanosleep(&(struct timespec){microseconds / 1000000, microseconds % 1000000 * 1000}, NULL);
}

struct timespec time_after(clockid_t clock, int milliseconds)
{
	struct timespec now;

	clock_gettime(clock, &now);
	long nanoseconds = now.tv_nsec + milliseconds % 1000 * 1000000L;

	return (struct timespec){now.tv_sec + milliseconds / 1000 + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

void alarm_init(struct alarm *alarm)
{
	pthread_condattr_t attributes;

	pthread_condattr_init(&attributes);
	pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
	pthread_cond_init(&alarm->changed, &attributes);
	pthread_mutex_init(&alarm->lock, NULL);
	alarm->has_rung = false;
}

void alarm_ring(struct alarm *alarm)
{
	if (alarm->has_rung)
		return;
	pthread_mutex_lock(&alarm->lock);
	alarm->has_rung = true;
	pthread_cond_signal(&alarm->changed);
	pthread_mutex_unlock(&alarm->lock);
}

bool alarm_wait(struct alarm *alarm, int milliseconds)
{
	struct timespec until = time_after(CLOCK_MONOTONIC, milliseconds);
	int error = 0;

	pthread_mutex_lock(&alarm->lock);
	while (!alarm->has_rung && !error)
		error = milliseconds == FOR_EVER ? pthread_cond_wait(&alarm->changed, &alarm->lock)
						 : pthread_cond_timedwait(&alarm->changed, &alarm->lock, &until);
	bool has_rung = atomic_exchange(&alarm->has_rung, false);

	pthread_mutex_unlock(&alarm->lock);
	return has_rung;
}
