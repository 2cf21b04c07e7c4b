#include "objects.h"

#include <errno.h>
#include <stdlib.h>

#include "threads.h"

#define BUCKET_BITS 15

// Entries are used again but never freed, so a reader can always follow a chain.
struct entry {
	_Atomic(const void *) address; // NULL if it is free.
	_Atomic(struct object *) object;
	struct entry *next;
};

static _Atomic(struct entry *) buckets[1 << BUCKET_BITS];

static size_t bucket_of(const void *address)
{
	return (uintptr_t)address * UINT64_C(0x9e3779b97f4a7c15) >> (64 - BUCKET_BITS);
}

bool object_add(struct object *object, const void *address, struct objects family[KINDS])
{
	size_t bucket = bucket_of(address);
	struct entry *entry = NULL;

	tables_lock();
	for (struct entry *each = buckets[bucket]; each; each = each->next) {
		if (each->address == address)
			each->object = NULL; // It has just been freed, or in a way that we do not see.
		if (!each->address)
			entry = each;
	}
	if (!entry) {
		entry = calloc(1, sizeof(*entry));
		if (entry) {
			entry->next = buckets[bucket];
			buckets[bucket] = entry;
		}
	}
	if (entry) {
		object->forks = fork_count();
		object->entry = entry;
		LIST_INSERT_HEAD(&family[object->kind], object, link);
		entry->address = address;
		entry->object = object;
	}
	tables_unlock();
	return entry;
}

void *object_find(const void *address, enum kind kind)
{
	for (struct entry *each = address ? buckets[bucket_of(address)] : NULL; each; each = each->next) {
		struct object *object = each->address == address ? each->object : NULL;

		// The entry may have been given to another address between those two reads.
		if (object && each->address == address)
			return object->kind == kind ? object : NULL;
	}
	return NULL;
}

void object_set_hidden(struct object *object, bool is_hidden)
{
	object->entry->object = is_hidden ? NULL : object;
}

int object_after_freeing(struct object *object, int error)
{
	int saved_errno = errno;

	if (error)
		object_set_hidden(object, false);
	else
		object->forget(object);
	errno = saved_errno;
	return error;
}

void object_remove(struct object *object)
{
	tables_lock();
	object->entry->object = NULL;
	object->entry->address = NULL;
	LIST_REMOVE(object, link);
	tables_unlock();
}

void object_free(struct object *object)
{
	object_remove(object);
	free(object);
}
