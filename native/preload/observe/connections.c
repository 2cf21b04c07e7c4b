#include "connections.h"

#include <errno.h>
#include <stdlib.h>

#include "tell.h"

// When a switch fails, every QP does, and each new peer costs a call to the daemon.
#define MAX_PEERS_TOLD 64

// The tables' lock guards it, since one thread may poll while another destroys the QP.
struct connection {
	struct object object;
	struct path path;
	bool has_setup_failed;
	bool is_down; // Its failure has been told, or the program has stopped it.
};

// A completion has only the QP's number. No object lies at an odd address.
static const void *address_of(const struct ibv_context *verbs, uint32_t qp_num)
{
	return (void *)(((uintptr_t)verbs << 20 ^ qp_num) << 1 | 1); // NOLINT(performance-no-int-to-ptr)
}

static struct connection *find(const struct ibv_context *verbs, uint32_t qp_num)
{
	return object_find(address_of(verbs, qp_num), KIND_CONNECTION);
}

static struct path path_of(const struct ibv_qp_attr *attr, int mask)
{
	const struct ibv_ah_attr *address = &attr->ah_attr;
	bool has_mtu = mask & IBV_QP_PATH_MTU && attr->path_mtu >= IBV_MTU_256 && attr->path_mtu <= IBV_MTU_4096;
	struct path path = {.port = address->port_num, .peer_lid = address->dlid, .has_grh = address->is_global != 0};

	path.mtu = has_mtu ? (uint16_t)(128 << attr->path_mtu) : 0;
	if (path.has_grh) {
		path.peer_gid = address->grh.dgid;
		path.gid_index = address->grh.sgid_index;
	}
	return path;
}

void connection_changing(struct ibv_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	if (!(mask & IBV_QP_STATE) || (attr->qp_state != IBV_QPS_ERR && attr->qp_state != IBV_QPS_RESET))
		return;
	tables_lock();
	struct connection *connection = find(qp->context, qp->qp_num);

	if (connection)
		connection->is_down = true;
	tables_unlock();
}

static struct connection *add(struct context *context, uint32_t qp_num)
{
	struct connection *connection = malloc(sizeof(*connection));

	if (!connection)
		return NULL;
	*connection = (struct connection){{KIND_CONNECTION, .forget = object_free}, .is_down = true};
	if (object_add(&connection->object, address_of(context->verbs, qp_num), context->family))
		return connection;
	free(connection);
	return NULL;
}

void connection_changed(struct ibv_qp *qp, const struct ibv_qp_attr *attr, int mask, int error)
{
	struct context *context = context_of(qp->context);

	if (!context || !(mask & IBV_QP_AV))
		return;
	int saved_errno = errno;
	struct connection *connection = find(qp->context, qp->qp_num);
	struct path path = path_of(attr, mask);
	bool had_failed = connection && connection->has_setup_failed;

	connection = connection ? connection : add(context, qp->qp_num);
	if (connection) {
		tables_lock();
		connection->path = path;
		connection->has_setup_failed = connection->is_down = error;
		tables_unlock();
	}
	if (error || had_failed)
		tell_failure(
			(struct failure){"ibv_modify_qp", context->device, error, .path = path, .is_handled = !error});
	errno = saved_errno;
}

void connection_forget(const struct ibv_context *verbs, uint32_t qp_num)
{
	struct connection *connection = find(verbs, qp_num);

	if (connection)
		object_free(&connection->object);
}

void connection_failed(const struct ibv_context *verbs, uint32_t qp_num, enum ibv_wc_status status)
{
	static unsigned int peers_told;
	struct failure failure = {"ibv_poll_cq", device_of(verbs), .status = status};
	bool is_flush = status == IBV_WC_WR_FLUSH_ERR;

	tables_lock();
	struct connection *connection = find(verbs, qp_num);
	// A QP with no peer of its own is told of all the same. And the request at fault may come behind a flush.
	bool is_news = !is_flush || (connection && !connection->is_down);

	if (connection) {
		connection->is_down = true;
		failure.path = connection->path;
		if (is_flush || peers_told++ >= MAX_PEERS_TOLD)
			failure.path = (struct path){.port = connection->path.port};
	}
	tables_unlock();
	if (is_news)
		tell_failure(failure);
}
