// Finds our record of a verbs object by its address. Finding takes no lock, since posts and polls do it.
#pragma once

#include <stdbool.h>
#include <sys/queue.h>

// In the order in which a context that closes lets go of them.
enum kind { KIND_CONNECTION, KIND_QP, KIND_CQ, KIND_EXTENDED_CQ, KIND_REGION, KIND_PD, KIND_CONTEXT, KINDS };

LIST_HEAD(objects, object);

// The first member of each record.
struct object {
	enum kind kind;
	unsigned int forks; // As `fork_count` was when it was added.
	struct entry *entry;
	LIST_ENTRY(object) link;
	void (*forget)(struct object *object); // Removes and frees the record.
};

// `family` has a list for each kind. False if there is no memory.
bool object_add(struct object *object, const void *address, struct objects family[KINDS]);
void *object_find(const void *address, enum kind kind);
// For while the real one is being freed, as another thread may be given its address at once.
void object_set_hidden(struct object *object, bool is_hidden);
// Forgets it, or shows it again if the real one could not be freed. Gives `error` back, and leaves errno alone.
int object_after_freeing(struct object *object, int error);
void object_remove(struct object *object);
// The `forget` of a record that holds nothing.
void object_free(struct object *object);
