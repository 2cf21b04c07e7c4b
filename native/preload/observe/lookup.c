// NCCL opens libibverbs itself and asks that handle for each call, which would pass a preloaded library by.
#include <dlfcn.h>
#include <string.h>

#include "real.h"

// Ours find their way back to that handle's copy, by the device that they are given.
__attribute__((noinline)) static void *replacement(void *handle, const char *name, const char *version)
{
#define TRY(call, its_version)                                             \
	if (strcmp(name, #call) == 0 && strcmp(version, its_version) == 0) \
		return real_dlvsym()(handle, name, version) ? (void *)(call) : NULL;
	REPLACED_CALLS(TRY)
#undef TRY
	return NULL;
}

EXPORTED void *dlvsym(void *restrict handle, const char *restrict name, const char *restrict version)
{
	void *ours = handle == RTLD_NEXT || handle == RTLD_DEFAULT ? NULL : replacement(handle, name, version);

	// It must be a tail call, since glibc takes the return address for who is asking. compiler.py checks that.
	return ours ? ours : real_dlvsym()(handle, name, version);
}
