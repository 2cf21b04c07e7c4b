#include "progress.h"

#include "completions.h"

// The CQ's events are the program's, so the thread can only look. It does so less often the longer nothing comes.
#define SHORTEST_PAUSE_US 50
#define LONGEST_PAUSE_US 10000

enum activity { IDLE, WAITING, MOVING };

// It is held for a whole round, so that a fork never finds the thread inside the provider.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, cq) watched;
static struct alarm has_work;
static _Thread_local bool is_locked_for_fork;
static bool is_running;
static unsigned int generation = 1;

static enum activity visit(struct cq *cq, long since_last_us)
{
	enum activity activity = IDLE;
	uint64_t heads = 0;

	cq_lock(cq);
	for (uint32_t place = 0; place < cq->places; place++)
		if (cq->queues[place]) {
			heads += cq->queues[place]->head;
			if (queue_stands_still(cq->queues[place]))
				completions_note_moved(cq, cq->queues[place]);
		}
	if (cq->moved)
		completions_gather(cq, (size_t)cq->promised_entries + 1);
	for (uint32_t place = 0; place < cq->places; place++)
		if (cq->queues[place]) {
			heads -= cq->queues[place]->head;
			queue_look_at(cq->queues[place], since_last_us);
			if (queue_needs_watching(cq->queues[place]))
				activity = WAITING;
		}
	cq_unlock(cq);
	return heads ? MOVING : activity;
}

static void *keep_moving(void *unused)
{
	long pause_us = SHORTEST_PAUSE_US;

	(void)unused;
	for (;;) {
		enum activity busiest = IDLE;

		sleep_us(pause_us);
		pthread_mutex_lock(&lock);
		for (struct cq *cq = LIST_FIRST(&watched); cq; cq = LIST_NEXT(cq, watch_link)) {
			enum activity activity = visit(cq, pause_us);

			busiest = activity > busiest ? activity : busiest;
		}
		pthread_mutex_unlock(&lock);
		// Where backlogs come and go while the program polls, the pause stays long.
		bool has_slept = busiest == IDLE && !alarm_wait(&has_work, 0) && alarm_wait(&has_work, FOR_EVER);

		pause_us = busiest == MOVING || has_slept ? SHORTEST_PAUSE_US : 2 * pause_us;
		pause_us = pause_us < LONGEST_PAUSE_US ? pause_us : LONGEST_PAUSE_US;
	}
	return NULL;
}

static void unlock(void)
{
	pthread_mutex_unlock(&lock);
}

static void before_fork(void)
{
	is_locked_for_fork = lock_for_fork(&lock);
}

static void in_parent(void)
{
	if (is_locked_for_fork)
		unlock();
}

// The parent's CQs are still the parent's to poll. They are not touched, as ibv_fork_init may keep their pages from us.
static void in_child(void)
{
	generation++;
	LIST_INIT(&watched);
	alarm_init(&has_work);
	is_running = false;
	in_parent();
	pthread_mutex_init(&lock, NULL);
}

static void set_up(void)
{
	alarm_init(&has_work);
	pthread_atfork(before_fork, in_parent, in_child);
}

bool progress_start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, set_up);
	pthread_mutex_lock(&lock);
	bool has_thread = is_running = is_running || thread_start(keep_moving, NULL, "rdmad-backlog");

	unlock();
	return has_thread;
}

void progress_watch(struct cq *cq)
{
	if (cq->watched_in != generation && progress_start()) {
		pthread_mutex_lock(&lock);
		if (atomic_exchange(&cq->watched_in, generation) != generation)
			LIST_INSERT_HEAD(&watched, cq, watch_link);
		unlock();
	}
	alarm_ring(&has_work);
}

void progress_unwatch(struct cq *cq)
{
	if (cq->watched_in != generation)
		return;
	pthread_mutex_lock(&lock);
	LIST_REMOVE(cq, watch_link);
	cq->watched_in = 0;
	unlock();
}
