// A plugin for Slurm that puts every task under `rdmactl run`, if the task's own root has the library.
// Slurm loads only a plugin that was compiled for its own release. docs/schedulers.md says how to do that.
#include <slurm/spank.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define NAME "librdmad-run.so"
#define MAX_PRELOAD_BYTES 8192

SPANK_PLUGIN(rdmad, 1)

static bool is_declined(spank_t spank)
{
	char value[sizeof("0")] = "";
	spank_err_t error = spank_getenv(spank, "RDMAD_RUN_OFF", value, sizeof(value));

	return error == ESPANK_NOSPACE || (error == ESPANK_SUCCESS && *value && *value != '0');
}

static void append(char *list, size_t size_bytes, const char *path)
{
	size_t used_bytes = strlen(list);

	if (used_bytes + strlen(path) + sizeof(":") <= size_bytes)
		(void)snprintf(list + used_bytes, size_bytes - used_bytes, "%s%s", used_bytes ? ":" : "", path);
}

// By now a plugin that is listed earlier has put the task in its container. A failure would end the task.
int slurm_spank_task_init(spank_t spank, int count, char **arguments)
{
	const char *library = count ? arguments[0] : "/usr/lib/rdmad/" NAME;
	char given[MAX_PRELOAD_BYTES] = "", kept[MAX_PRELOAD_BYTES] = "", *rest = NULL;
	bool has_ours = false;

	if (spank_getenv(spank, "LD_PRELOAD", given, sizeof(given)) == ESPANK_NOSPACE)
		return 0;
	// A step inherits ours from its batch script, and in a container each program would complain of it.
	for (char *path = strtok_r(given, ": ", &rest); path; path = strtok_r(NULL, ": ", &rest)) {
		bool is_ours = strstr(path, "/" NAME);

		if (is_ours && access(path, R_OK) != 0)
			continue;
		has_ours |= is_ours;
		append(kept, sizeof(kept), path);
	}
	if (!has_ours && !is_declined(spank) && access(library, R_OK) == 0)
		append(kept, sizeof(kept), library);
	if (*kept)
		spank_setenv(spank, "LD_PRELOAD", kept, 1);
	else
		spank_unsetenv(spank, "LD_PRELOAD");
	return 0;
}
