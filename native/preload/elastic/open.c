// Opens devices.
#include <errno.h>

#include "data_path.h"
#include "ladder.h"
#include "observe/daemon.h"
#include "observe/extended_cq.h"
#include "observe/say.h"
#include "observe/settings.h"

static struct context *adopt(const struct ibv_device *device, struct ibv_context *verbs)
{
	struct context *context = context_opened(device, verbs);

	if (context && context->create_qp_ex)
		verbs_get_ctx(verbs)->create_qp_ex = ladder_create_qp_ex;
	if (context && context->create_cq_ex)
		verbs_get_ctx(verbs)->create_cq_ex = extended_cq_create;
	return context;
}

EXPORTED struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	const struct real_calls *calls = real_of_device(device);

	if (!calls->ibv_open_device) {
		errno = ENODEV;
		return NULL;
	}
	daemon_meet();
	struct ibv_context *verbs = calls->ibv_open_device(device);
	struct context *context = adopt(device, verbs);

	if (context)
		data_path_divert(context);
	return verbs;
}

// Whoever opens a device in this way works on its rings directly, so what it makes is only counted.
EXPORTED struct ibv_context *mlx5dv_open_device(struct ibv_device *device, struct mlx5dv_context_attr *attr)
{
	static atomic_bool has_said;
	const struct real_calls *calls = real_mlx5(device);

	if (!calls->mlx5dv_open_device) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	real_of_device(device);
	daemon_meet();
	struct ibv_context *verbs = calls->mlx5dv_open_device(device, attr);

	// Libraries try this on every device, and then the usual way.
	if (!verbs)
		return NULL;
	adopt(device, verbs);
	if ((settings()->max_depth || settings()->inline_bytes || settings()->ride_out_seconds) &&
	    !atomic_exchange(&has_said, true))
		say("the program has opened a device through mlx5dv. No flag has any effect on the QPs that it makes "
		    "through DEVX.");
	return verbs;
}
