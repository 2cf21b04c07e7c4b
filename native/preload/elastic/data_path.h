// Posting, polling and arming. The header's inline functions call these through the context.
#pragma once

#include "observe/context.h"

// Before the program has the context, so that no thread is in the provider and none has kept a pointer to it.
void data_path_divert(struct context *context);
bool is_diverted(const struct context *context);
