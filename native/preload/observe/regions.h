// Registrations of memory: counted, held to the quotas, and explained.
#pragma once

#include <infiniband/verbs.h>

// For our own memory, which is in its QP's price. The real call frees it.
struct ibv_mr *register_uncounted(struct ibv_pd *pd, void *address, size_t bytes);
