// A device that the program has opened.
#pragma once

#include "accounting.h"
#include "objects.h"
#include "real.h"

struct context {
	struct object object;
	struct ibv_context *verbs;
	const struct ibv_device *verbs_device;
	struct device *device;
	struct objects family[KINDS];
	// The provider's own.
	struct ibv_context_ops ops;
	struct ibv_qp *(*create_qp_ex)(struct ibv_context *context, struct ibv_qp_init_attr_ex *wanted);
	struct ibv_cq_ex *(*create_cq_ex)(struct ibv_context *context, struct ibv_cq_init_attr_ex *wanted);
	bool is_closing; // The kernel frees what is left on it, once no process has it open.
};

// NULL for one that was opened in a way that we do not see. All that is made on it is then left alone.
static inline struct context *context_of(const struct ibv_context *verbs)
{
	struct context *context = object_find(verbs, KIND_CONTEXT);

	// One that was closed in such a way may have left its record to another at the same address.
	return context && context->verbs_device == verbs->device ? context : NULL;
}

static inline struct device *device_of(const struct ibv_context *verbs)
{
	struct context *context = context_of(verbs);

	return context ? context->device : NULL;
}

// After the real call, which may have failed. NULL if the context is to be left alone. It leaves errno alone too.
struct context *context_opened(const struct ibv_device *device, struct ibv_context *verbs);
