#include "real.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "threads.h"

#define MAX_COPIES 16
#define MAX_DEVICES 1024

// The copies of one library. They are only ever added, and each is kept loaded.
struct copies {
	const char *anchor, *version; // A call that every copy has.
	bool (*owns)(const struct real_calls *calls, struct ibv_device *device);
	struct copy {
		void *anchor;
		struct real_calls calls;
	} items[MAX_COPIES];
	atomic_size_t count;
	atomic_ullong loads_seen;
};

struct loaded {
	size_t skip;
	unsigned long long loads;
	char path[PATH_MAX];
};

static const struct real_calls absent;

static struct owner {
	_Atomic(const struct ibv_device *) device;
	_Atomic(const struct real_calls *) calls;
} owners[MAX_DEVICES];

dlvsym_call *real_dlvsym(void)
{
	return (dlvsym_call *)dlsym(RTLD_NEXT, "dlvsym");
}

static bool is_ours(const void *address)
{
	Dl_info its, ours;

	return dladdr(address, &its) && dladdr(&absent, &ours) && its.dli_fbase == ours.dli_fbase;
}

// A library that was linked with no versions is found only by dlsym.
static void *symbol(void *handle, const char *name, const char *version)
{
	void *found = real_dlvsym()(handle, name, version);

	found = found ? found : dlsym(handle, name);
	return found && !is_ours(found) ? found : NULL;
}

static struct copy *with_anchor(struct copies *copies, const void *anchor)
{
	for (struct copy *each = copies->items; each < copies->items + copies->count; each++)
		if (each->anchor == anchor)
			return each;
	return NULL;
}

// No lock is held while the loader is asked, since a thread that has the loader's own may be waiting for ours.
static bool add(struct copies *copies, void *handle)
{
	struct copy copy = {.anchor = symbol(handle, copies->anchor, copies->version)};

	if (!copy.anchor || with_anchor(copies, copy.anchor))
		return false;
#define FIND(name, version) copy.calls.name = (__typeof__(copy.calls.name))symbol(handle, #name, version);
	ALL_CALLS(FIND)
#undef FIND
	tables_lock();
	if (!with_anchor(copies, copy.anchor) && copies->count < MAX_COPIES) {
		copies->items[copies->count] = copy;
		copies->count++;
	}
	tables_unlock();
	return true;
}

static int find_loaded(struct dl_phdr_info *library, size_t size, void *wanted)
{
	struct loaded *loaded = wanted;

	(void)size;
	loaded->loads = library->dlpi_adds;
	if (loaded->skip--)
		return 0;
	(void)snprintf(loaded->path, sizeof(loaded->path), "%s", library->dlpi_name);
	return 1;
}

// The global scope comes first, as it does for a caller, with whatever is preloaded behind us.
static void look_for(struct copies *copies)
{
	struct loaded loaded = {0};

	dl_iterate_phdr(find_loaded, &loaded);
	unsigned long long loads = loaded.loads;

	if (loads == copies->loads_seen)
		return;
	add(copies, RTLD_NEXT);
	for (size_t at = 1; loaded.skip = at, dl_iterate_phdr(find_loaded, &loaded); at++) {
		void *handle = dlopen(loaded.path, RTLD_LAZY | RTLD_NOLOAD);
		void *anchor = handle ? symbol(handle, copies->anchor, copies->version) : NULL;
		Dl_info home;
		bool is_a_copy = anchor && dladdr(anchor, &home) && strcmp(home.dli_fname, loaded.path) == 0;

		if (handle && !(is_a_copy && add(copies, handle)))
			dlclose(handle);
	}
	copies->loads_seen = loads;
}

// Only a guess, which is then tested. It spares a copy that the program has not used from being started by the test.
// Behind a device, libibverbs keeps a pointer into the provider, and a provider is linked to its libibverbs.
static const struct copy *likely_owner(struct copies *copies, const struct ibv_device *device)
{
	Dl_info provider;
	void *handle = dladdr(*(void *const *)(device + 1), &provider)
			       ? dlopen(provider.dli_fname, RTLD_LAZY | RTLD_NOLOAD)
			       : NULL;

	if (!handle)
		return NULL;
	const struct copy *copy = with_anchor(copies, symbol(handle, copies->anchor, copies->version));

	dlclose(handle);
	return copy;
}

static const struct real_calls *owner_among(struct copies *copies, struct ibv_device *device)
{
	int saved_errno = errno, state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	look_for(copies);
	size_t count = copies->count;
	const struct copy *found = device && count > 1 ? likely_owner(copies, device) : NULL;

	found = found && copies->owns(&found->calls, device) ? found : NULL;
	for (size_t at = 0; device && count > 1 && !found && at < count; at++)
		found = copies->owns(&copies->items[at].calls, device) ? &copies->items[at] : NULL;
	dlerror();
	pthread_setcancelstate(state, NULL);
	errno = saved_errno;
	return found ? &found->calls : count ? &copies->items[0].calls : &absent;
}

static bool lists(const struct real_calls *calls, struct ibv_device *device)
{
	struct ibv_device **devices = calls->ibv_get_device_list ? calls->ibv_get_device_list(NULL) : NULL;
	bool is_listed = false;

	for (struct ibv_device **each = devices; each && *each; each++)
		is_listed |= *each == device;
	if (devices)
		calls->ibv_free_device_list(devices);
	return is_listed;
}

static bool drives(const struct real_calls *calls, struct ibv_device *device)
{
	return calls->mlx5dv_is_supported && calls->mlx5dv_is_supported(device);
}

const struct real_calls *real_of_device(struct ibv_device *device)
{
	static struct copies verbs = {"ibv_open_device", "IBVERBS_1.1", .owns = lists};
	const struct real_calls *calls = owner_among(&verbs, device);

	tables_lock();
	for (struct owner *each = owners; each < owners + MAX_DEVICES; each++)
		if (!each->device || each->device == device) {
			each->calls = calls;
			each->device = device;
			break;
		}
	tables_unlock();
	return calls;
}

const struct real_calls *real(const struct ibv_context *context)
{
	for (const struct owner *each = owners; each < owners + MAX_DEVICES && each->device; each++)
		if (each->device == context->device)
			return each->calls;
	return real_of_device(context->device);
}

const struct real_calls *real_mlx5(struct ibv_device *device)
{
	static struct copies mlx5 = {"mlx5dv_init_obj", "MLX5_1.2", .owns = drives};

	return owner_among(&mlx5, device);
}
