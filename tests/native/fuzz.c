// A libFuzzer target for all that the library parses: the daemon's replies, and the numbers in its environment.
#include <stdlib.h>
#include <string.h>

#include "elastic/plans.h"
#include "observe/json.h"
#include "observe/settings.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = strndup((const char *)data, size), line[40];
	const char *reply = json_member(text, "parameters");
	struct ibv_qp_cap asked = {128, 512, 1, 1, 64};
	struct plan plan = {{size % 2, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, 16, 48}};

	plan_read_limits(reply, &plan.limits);
	plan_rungs(&plan, &asked, size % 3, size % 5 * 32);
	plan_read_prices(reply, &plan);
	if (!plan.count || plan.count > MAX_RUNGS)
		abort();
	for (const struct rung *rung = plan.rungs; rung < plan.rungs + plan.count; rung++)
		if (!rung->send_wr || rung->send_wr > 128 || !rung->recv_wr || rung->recv_wr > 512 ||
		    rung->inline_bytes > 64 || (size % 2 == 0 && rung_is_elastic(rung, &asked)))
			abort();
	json_text(json_member(reply, "line"), line, sizeof(line));
	for (const char *at = line; *at; at++)
		if ((unsigned char)*at < ' ')
			abort();
	accounting_read_lease(reply, true);
	settings_number(text);
	free(text);
	return 0;
}
