#include "wire.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "json.h"
#include "settings.h"

#define MAX_MESSAGE_BYTES ((size_t)128 * 1024)

// The thread that watches it has it too, and the last of the two closes it.
struct connection {
	int descriptor;
	struct stat identity;
	struct alarm *on_hangup;
	atomic_uint users;
};

static struct connection *current;
static char message[MAX_MESSAGE_BYTES];
static size_t message_bytes;

// A program may close every descriptor, and then open a file of its own under that number.
static bool is_still_ours(const struct connection *connection)
{
	struct stat now;

	return connection && fstat(connection->descriptor, &now) == 0 && now.st_ino == connection->identity.st_ino &&
	       now.st_dev == connection->identity.st_dev;
}

static void let_go(struct connection *connection)
{
	if (--connection->users)
		return;
	if (is_still_ours(connection))
		close(connection->descriptor);
	free(connection);
}

static void *watch(void *argument)
{
	struct connection *connection = argument;

	while (is_still_ours(connection) && poll(&(struct pollfd){connection->descriptor, POLLRDHUP, 0}, 1, -1) < 0 &&
	       errno == EINTR)
		continue;
	if (connection->users > 1)
		alarm_ring(connection->on_hangup);
	let_go(connection);
	thread_is_ending();
	return NULL;
}

int wire_open(void)
{
	wire_close();
	struct connection made = {socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), .users = 1};

	if (made.descriptor < 0)
		return errno;
	if (!fstat(made.descriptor, &made.identity) &&
	    !connect(made.descriptor, (const struct sockaddr *)&settings()->socket, sizeof(settings()->socket)))
		current = malloc(sizeof(*current));
	int error = current ? 0 : errno;

	if (current)
		*current = made;
	else
		close(made.descriptor);
	return error;
}

void wire_watch(struct alarm *on_hangup)
{
	if (!current || current->on_hangup)
		return;
	current->on_hangup = on_hangup;
	current->users++;
	if (!thread_start(watch, current, "rdmad-hangup"))
		current->users--;
}

void wire_close(void)
{
	if (is_still_ours(current))
		shutdown(current->descriptor, SHUT_RDWR);
	if (current)
		let_go(current);
	current = NULL;
}

void wire_leave_to_parent(void)
{
	if (current) {
		current->users = 1;
		let_go(current);
	}
	current = NULL;
}

bool wire_is_open(void)
{
	char byte;

	return is_still_ours(current) && recv(current->descriptor, &byte, 1, MSG_PEEK) < 0 && errno == EAGAIN;
}

void wire_begin(const char *method)
{
	message_bytes = 0;
	wire_add("{\"method\":\"io.rdmad.Broker.%s\",\"parameters\":{", method);
}

void wire_add(const char *format, ...)
{
	va_list values;

	if (message_bytes >= sizeof(message))
		return;
	va_start(values, format);
	message_bytes += (size_t)vsnprintf(message + message_bytes, sizeof(message) - message_bytes, format, values);
	va_end(values);
}

// After a send or a receive that has given `count`: 0 if it is worth another try.
static int wait_after(ssize_t count, short events, int64_t give_up_at)
{
	int64_t left_ms = give_up_at - now_ms();

	if (count == 0)
		return ECONNRESET;
	if (errno != EAGAIN)
		return errno;
	if (left_ms <= 0)
		return ETIMEDOUT;
	poll(&(struct pollfd){current->descriptor, events, 0}, 1, (int)left_ms);
	return 0;
}

int wire_call(int timeout_ms, const char **parameters)
{
	int64_t give_up_at = now_ms() + timeout_ms;
	int error = is_still_ours(current) ? 0 : EBADF;
	size_t done = 0;

	wire_add("}}");
	if (message_bytes >= sizeof(message))
		return EMSGSIZE;
	// The NUL goes too, since it ends a message.
	while (!error && done <= message_bytes) {
		ssize_t count = send(current->descriptor, message + done, message_bytes + 1 - done, MSG_NOSIGNAL);

		done += count > 0 ? (size_t)count : 0;
		error = count > 0 ? 0 : wait_after(count, POLLOUT, give_up_at);
	}
	for (done = 0; !error && (!done || message[done - 1]);) {
		if (done == sizeof(message))
			return EMSGSIZE;
		ssize_t count = recv(current->descriptor, message + done, sizeof(message) - done, 0);

		done += count > 0 ? (size_t)count : 0;
		error = count > 0 ? 0 : wait_after(count, POLLIN, give_up_at);
	}
	if (error)
		return error;
	*parameters = json_member(message, "parameters");
	if (!*parameters)
		return EPROTO;
	*parameters = json_member(message, "error") ? NULL : *parameters;
	return 0;
}
