// The socket to the daemon, with one varlink call at a time. Its user must see to that.
#pragma once

#include <stdbool.h>

#include "threads.h"

// Each gives 0 or an errno.
int wire_open(void);
// `parameters` is then the reply's, or NULL if the reply is an error, and lasts until the next call.
int wire_call(int timeout_ms, const char **parameters);

// A thread then sleeps until the daemon hangs up.
void wire_watch(struct alarm *on_hangup);
void wire_close(void);
void wire_leave_to_parent(void);
bool wire_is_open(void);

void wire_begin(const char *method);
// Adds to the call's parameters.
void wire_add(const char *format, ...) __attribute__((format(printf, 1, 2)));

static inline const char *wire_flag(bool value)
{
	return value ? "true" : "false";
}
