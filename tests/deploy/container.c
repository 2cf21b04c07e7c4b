// A plugin for Slurm that moves a task to a root without rdmad's files, in the hook in which pyxis enters a container.
#include <sched.h>
#include <slurm/spank.h>
#include <stddef.h>
#include <sys/mount.h>

SPANK_PLUGIN(container, 1)

int slurm_spank_task_init(spank_t spank, int count, char **arguments)
{
	char wanted[2];

	if (spank_getenv(spank, "IN_CONTAINER", wanted, sizeof(wanted)) != ESPANK_SUCCESS)
		return 0;
	if (unshare(CLONE_NEWNS) != 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0)
		return -1;
	for (int at = 0; at < count; at++)
		if (mount("none", arguments[at], "tmpfs", 0, NULL) != 0)
			return -1;
	return 0;
}
