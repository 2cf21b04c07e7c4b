#include "say.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "settings.h"
#include "threads.h"

#define MAX_LINES 20

// If nobody reads standard error any more, that must not kill the program.
static void write_without_signal(const char *text)
{
	sigset_t broken_pipe, before;

	sigemptyset(&broken_pipe);
	sigaddset(&broken_pipe, SIGPIPE);
	pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
	if (write(STDERR_FILENO, text, strlen(text)) < 0 && errno == EPIPE && !sigismember(&before, SIGPIPE))
		sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void say(const char *format, ...)
{
	static atomic_uint lines;
	char text[MAX_LINE_BYTES], line[MAX_LINE_BYTES + sizeof("rdmad: \n")];
	int saved_errno = errno, state;
	va_list values;

	if (settings()->is_quiet || lines >= MAX_LINES)
		return;
	lines++;
	va_start(values, format);
	(void)vsnprintf(text, sizeof(text), format, values);
	va_end(values);
	(void)snprintf(line, sizeof(line), "rdmad: %s\n", text);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	write_without_signal(line);
	pthread_setcancelstate(state, NULL);
	errno = saved_errno;
}
