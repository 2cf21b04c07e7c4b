// Reads the daemon's replies. What is absent, cut short or of another type reads as 0, false or empty.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Each takes the start of a value in a text that ends with NUL, or NULL.
const char *json_member(const char *object, const char *name);
const char *json_item(const char *array, size_t index);
uint64_t json_number(const char *value);
bool json_is_true(const char *value);
// It is cut to fit, and a control character or an escape for one becomes a question mark.
void json_text(const char *value, char *text, size_t size);
