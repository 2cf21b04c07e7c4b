// Lines on the program's standard error.
#pragma once

#define MAX_LINE_BYTES 2048

// It leaves errno alone.
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
