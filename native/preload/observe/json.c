#include "json.h"

#include <stdlib.h>
#include <string.h>

static const char *past_blanks(const char *at)
{
	return at + strspn(at, " \t\r\n");
}

static const char *past_string(const char *at)
{
	for (at++; *at && *at != '"'; at++)
		at += *at == '\\' && at[1];
	return *at ? at + 1 : at;
}

// What follows the next comma at this level, or NULL at the level's end.
static const char *next_in_list(const char *at)
{
	size_t depth = 0;

	while (*at && (depth || !strchr(",]}", *at))) {
		depth += *at == '[' || *at == '{';
		depth -= *at == ']' || *at == '}';
		at = *at == '"' ? past_string(at) : at + 1;
	}
	return *at == ',' ? past_blanks(at + 1) : NULL;
}

const char *json_member(const char *object, const char *name)
{
	size_t length = strlen(name);

	if (!object || *object != '{')
		return NULL;
	for (const char *at = past_blanks(object + 1); at && *at == '"'; at = next_in_list(at))
		if (strncmp(at + 1, name, length) == 0 && at[1 + length] == '"') {
			at = past_blanks(at + length + 2);
			return *at == ':' ? past_blanks(at + 1) : NULL;
		}
	return NULL;
}

const char *json_item(const char *array, size_t index)
{
	const char *at = array && *array == '[' ? past_blanks(array + 1) : NULL;

	for (; at && index; index--)
		at = next_in_list(at);
	return at && *at && *at != ']' ? at : NULL;
}

uint64_t json_number(const char *value)
{
	return value && *value >= '0' && *value <= '9' ? strtoull(value, NULL, 10) : 0;
}

bool json_is_true(const char *value)
{
	return value && strncmp(value, "true", 4) == 0;
}

void json_text(const char *value, char *text, size_t size)
{
	size_t length = 0;

	for (const char *at = value && *value == '"' ? value + 1 : ""; *at && *at != '"' && length + 1 < size; at++) {
		bool is_control = (unsigned char)*at < ' ' || *at == '\x7f';

		if (*at == '\\' && at[1]) {
			at++;
			is_control = !strchr("\"\\/", *at);
		}
		text[length++] = *(is_control ? "?" : at);
	}
	text[length] = '\0';
}
