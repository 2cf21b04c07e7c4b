// The conversation with the daemon. A program waits for a silent daemon once; from then on only our thread does.
#pragma once

#include "accounting.h"

// Before anything is made, and again after a fork. The daemon sees to the memlock limit meanwhile.
void daemon_meet(void);
// 0, or the errno of the last try to reach it.
int daemon_why_away(void);
// It changes whenever what the daemon has said may no longer hold.
unsigned int daemon_meetings(void);

// False if a quota refuses it. `is_optional`: a smaller rung would do.
bool daemon_lease(struct amount need, bool is_optional);
void daemon_report_now(void);

// If this is true: wire_add, daemon_call, and then daemon_end.
bool daemon_begin(const char *method);
// The reply's parameters, or NULL.
const char *daemon_call(void);
void daemon_end(void);
