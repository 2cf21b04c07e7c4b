// Loads plug-ins for themselves alone, as Python does, and then runs the `main` of each: loads CASE PLUG-IN...
#include <dlfcn.h>
#include <stdio.h>

#define MAX_PLUG_INS 4

int main(int count, char **arguments)
{
	int (*mains[MAX_PLUG_INS])(int, char **) = {0};

	for (int at = 2; at < count && at - 2 < MAX_PLUG_INS; at++) {
		void *plug_in = dlopen(arguments[at], RTLD_LAZY | RTLD_LOCAL);

		if (!plug_in)
			return fprintf(stderr, "%s\n", dlerror());
		mains[at - 2] = dlsym(plug_in, "main");
	}
	for (int at = 0; at < MAX_PLUG_INS && mains[at]; at++)
		if (mains[at](2, arguments))
			return 1;
	return 0;
}
