#include "own_limits.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "wire.h"

// None of this allocates, since memory may be just what has run out.
static uint64_t first_number_in(const char *path)
{
	char text[32] = "";
	int file = open(path, O_RDONLY | O_CLOEXEC);

	if (file < 0)
		return 0;
	ssize_t count = read(file, text, sizeof(text) - 1);

	close(file);
	return count > 0 ? strtoull(text, NULL, 10) : 0;
}

static uint64_t lines_in(const char *path)
{
	char text[4096];
	int file = open(path, O_RDONLY | O_CLOEXEC);
	uint64_t lines = 0;

	if (file < 0)
		return 0;
	for (ssize_t count; (count = read(file, text, sizeof(text))) > 0;)
		while (count--)
			lines += text[count] == '\n';
	close(file);
	return lines;
}

static uint64_t soft_limit(__rlimit_resource_t resource)
{
	struct rlimit limit;

	return getrlimit(resource, &limit) || limit.rlim_cur == RLIM_INFINITY ? 0 : limit.rlim_cur;
}

void own_limits_write(bool with_mappings)
{
	wire_add("\"limits\":{\"max_files\":%" PRIu64 ",\"address_space_bytes\":%" PRIu64, soft_limit(RLIMIT_NOFILE),
		 soft_limit(RLIMIT_AS));
	if (with_mappings)
		wire_add(",\"mapped_bytes\":%" PRIu64 ",\"max_mappings\":%" PRIu64 ",\"mappings\":%" PRIu64,
			 first_number_in("/proc/self/statm") * (uint64_t)getpagesize(),
			 first_number_in("/proc/sys/vm/max_map_count"), lines_in("/proc/self/maps"));
	wire_add("},");
}
