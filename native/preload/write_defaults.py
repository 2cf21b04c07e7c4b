"""Prints elastic/defaults.h from the drivers' profiles and the config's defaults. A test holds the two equal."""

from rdmad.config.settings import Sizing
from rdmad.verbs.profiles import PROFILE_BY_PROVIDER, UNKNOWN_DRIVER

print("// What holds with no daemon. write_defaults.py has written this, so change its sources and not this file.")
print('#pragma once\n\n#include "driver.h"\n')
print(f"#define MIN_SEND_WR {Sizing().min_send_wr}\n#define MIN_RECV_WR {Sizing().min_recv_wr}\n")
print("// clang-format off\nstatic const struct provider {\n\tconst char *prefix;\n\tstruct driver driver;")
print("} PROVIDERS[] = {")
for prefix, profile in (PROFILE_BY_PROVIDER | {"": UNKNOWN_DRIVER}).items():
    traits = profile.frees_slots_unpolled, profile.resizes_cq_safely, profile.flush_gives_event, profile.ignores_inline
    print(f'\t{{"{prefix}", {{{", ".join(str(each).lower() for each in traits)}}}}},')
print("};\n// clang-format on")
