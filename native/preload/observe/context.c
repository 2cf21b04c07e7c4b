// Keeps track of contexts and PDs, and explains the calls that need nothing else from us.
#include "context.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tell.h"

// libibverbs tries other ways to the file when it is refused, and leaves the errno of the last.
static int why_not_opened(const struct ibv_device *device, int error)
{
	char path[sizeof("/dev/infiniband/") + sizeof(device->dev_name)];

	(void)snprintf(path, sizeof(path), "/dev/infiniband/%s", device->dev_name);
	int file = open(path, O_RDWR | O_CLOEXEC);

	if (file >= 0)
		close(file);
	return file < 0 && (errno == EPERM || errno == EACCES || errno == EMFILE) ? errno : error;
}

struct context *context_opened(const struct ibv_device *device, struct ibv_context *verbs)
{
	int saved_errno = errno;
	struct device *booked = accounting_device(device->name);
	struct context *context = verbs && booked ? calloc(1, sizeof(*context)) : NULL;

	if (!verbs)
		tell_failure((struct failure){"ibv_open_device", booked, .error = why_not_opened(device, saved_errno)});
	if (context)
		*context = (struct context){
			{KIND_CONTEXT, .forget = object_free}, verbs, device, booked, .ops = verbs->ops};
	if (context && !object_add(&context->object, verbs, context->family)) {
		free(context);
		context = NULL;
	}
	// These two are inline functions in the header, which call through the context.
	if (context && verbs_get_ctx_op(verbs, create_qp_ex))
		context->create_qp_ex = verbs_get_ctx(verbs)->create_qp_ex;
	if (context && verbs_get_ctx_op(verbs, create_cq_ex))
		context->create_cq_ex = verbs_get_ctx(verbs)->create_cq_ex;
	errno = saved_errno;
	return context;
}

EXPORTED int ibv_close_device(struct ibv_context *context)
{
	struct context *ours = context_of(context);

	if (ours) {
		ours->is_closing = true;
		for (enum kind kind = 0; kind < KIND_CONTEXT; kind++)
			while (!LIST_EMPTY(&ours->family[kind]))
				LIST_FIRST(&ours->family[kind])->forget(LIST_FIRST(&ours->family[kind]));
		context->ops = ours->ops; // The provider may use them as it closes.
		object_free(&ours->object);
	}
	return real(context)->ibv_close_device(context);
}

EXPORTED struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = real(context)->ibv_create_comp_channel(context);

	if (!channel)
		tell_failure((struct failure){"ibv_create_comp_channel", device_of(context), .error = errno});
	return channel;
}

// A PD that we have no record of may be a parent domain, with a thread domain that takes the provider's locks away.
EXPORTED struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = real(context)->ibv_alloc_pd(context);
	struct context *ours = context_of(context);

	if (!pd)
		tell_failure((struct failure){"ibv_alloc_pd", device_of(context), .error = errno});
	struct object *record = pd && ours ? malloc(sizeof(*record)) : NULL;

	if (record) {
		*record = (struct object){KIND_PD, .forget = object_free};
		if (!object_add(record, pd, ours->family))
			free(record);
	}
	return pd;
}

EXPORTED int ibv_dealloc_pd(struct ibv_pd *pd)
{
	struct object *record = object_find(pd, KIND_PD);

	if (!record)
		return real(pd->context)->ibv_dealloc_pd(pd);
	object_set_hidden(record, true);
	return object_after_freeing(record, real(pd->context)->ibv_dealloc_pd(pd));
}

EXPORTED struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
	struct ibv_srq *srq = real(pd->context)->ibv_create_srq(pd, srq_init_attr);

	if (!srq)
		tell_failure((struct failure){"ibv_create_srq", device_of(pd->context), errno,
					      .asked.max_recv_wr = srq_init_attr->attr.max_wr});
	return srq;
}
