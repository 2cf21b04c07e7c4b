// mlx5 lets a program work on a QP's or a CQ's rings itself, which would pass a backlog by.
#include <errno.h>

#include "observe/say.h"
#include "qp.h"

// As in mlx5dv.h, which not every host has. Bit N of the type asks for a view of the Nth object.
enum { QP, CQ, KINDS_WITH_CONTEXT = 7 };

struct mlx5dv_obj {
	struct {
		void *object, *view;
	} kinds[KINDS_WITH_CONTEXT];
};

// Each of those kinds begins with its context.
static struct ibv_device *device_in(const struct mlx5dv_obj *obj, uint64_t type)
{
	for (int kind = 0; kind < KINDS_WITH_CONTEXT; kind++)
		if (type >> kind & 1)
			return (*(struct ibv_context **)obj->kinds[kind].object)->device;
	return NULL;
}

// From then on, no QP on it is made elastic.
static bool allows_view(struct cq *cq)
{
	if (!cq)
		return true;
	cq_lock(cq);
	bool is_allowed = cq->has_direct_view = !cq->queue_count && !cq->kept.count && !cq->wakeup.is_posted;

	cq_unlock(cq);
	return is_allowed;
}

EXPORTED int mlx5dv_init_obj(struct mlx5dv_obj *obj, uint64_t obj_type)
{
	if ((obj_type >> QP & 1 && qp_is_elastic(qp_of(obj->kinds[QP].object))) ||
	    (obj_type >> CQ & 1 && !allows_view(cq_of(obj->kinds[CQ].object)))) {
		say("mlx5dv_init_obj is refused, as the rings of an elastic QP and of its CQ cannot be used "
		    "directly. "
		    "Fix: Have the program ask for smaller queues.");
		return errno = EOPNOTSUPP;
	}
	const struct real_calls *calls = real_mlx5(device_in(obj, obj_type));

	return calls->mlx5dv_init_obj ? calls->mlx5dv_init_obj(obj, obj_type) : EOPNOTSUPP;
}
