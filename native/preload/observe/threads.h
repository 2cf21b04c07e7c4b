// Our own threads, and living among the program's.
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

// For the tables and the accounting. Nothing else is locked, and nothing is waited for, while it is held.
void tables_lock(void);
void tables_unlock(void);

// False after a bounded wait. The fork may come from the crash handler of a thread that has the lock, or holds up its
// holder.
bool lock_for_fork(pthread_mutex_t *lock);
// It rises in each child, so what has another count was made by a parent.
unsigned int fork_count(void);

// It is detached, takes no signal, and keeps no process alive. One that returns calls `thread_is_ending` first.
bool thread_start(void *(*body)(void *), void *argument, const char *name);
void thread_is_ending(void);

#define FOR_EVER (-1)

int64_t now_ms(void);
void sleep_us(long microseconds);
struct timespec time_after(clockid_t clock, int milliseconds);

struct alarm {
	pthread_mutex_t lock;
	pthread_cond_t changed;
	atomic_bool has_rung;
};

void alarm_init(struct alarm *alarm);
void alarm_ring(struct alarm *alarm);
// True if it has rung since the last wait.
bool alarm_wait(struct alarm *alarm, int milliseconds);
