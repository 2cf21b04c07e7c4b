// The process's own limits, which only it can read in full. The daemon judges them.
#pragma once

#include <stdbool.h>

// Adds them to the call that is begun. What cannot be read is 0. Counting mappings takes time.
void own_limits_write(bool with_mappings);
