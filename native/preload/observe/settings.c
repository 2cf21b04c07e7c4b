#include "settings.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

static struct settings given;

uint32_t settings_number(const char *text)
{
	if (!text || text[strspn(text, "0123456789")])
		return 0;
	unsigned long long value = strtoull(text, NULL, 10);

	return value <= UINT32_MAX ? (uint32_t)value : 0;
}

static void read_environment(void)
{
	const char *path = secure_getenv("RDMAD_SOCKET");
	int saved_errno = errno;

	if (!path || !*path)
		path = "/run/rdmad/rdmad.sock";
	// One that is too long stays without a family, and connecting then fails.
	if (strlen(path) < sizeof(given.socket.sun_path)) {
		given.socket.sun_family = AF_UNIX;
		memcpy(given.socket.sun_path, path, strlen(path) + 1);
	}
	given.inline_bytes = settings_number(secure_getenv("RDMAD_RUN_INLINE"));
	given.max_depth = settings_number(secure_getenv("RDMAD_RUN_MAX_DEPTH"));
	given.ride_out_seconds = settings_number(secure_getenv("RDMAD_RUN_RIDE_OUT"));
	given.is_quiet = settings_number(secure_getenv("RDMAD_RUN_QUIET"));
	errno = saved_errno;
}

const struct settings *settings(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, read_environment);
	return &given;
}
