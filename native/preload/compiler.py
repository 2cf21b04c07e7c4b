"""Compiles the preload library. As a script: compiler.py OUTPUT [FLAG]..."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
LANGUAGE = ["-std=c11", "-D_GNU_SOURCE", f"-I{FOLDER}"]
WARNINGS = ["-Wall", "-Wextra", "-Wconversion", "-Wshadow"]
# -O2 comes after CFLAGS, since dlvsym needs its tail call.
CODE = ["-O2", "-fPIC", "-fvisibility=hidden", "-fstack-protector-strong", "-pthread"]
# Its threads never end, so it must never be unloaded.
LINKING = ["-shared", "-ldl", f"-Wl,--version-script={FOLDER / 'exports.map'},-Bsymbolic-functions,-z,nodelete,-z,now"]


class CannotCompile(Exception):
    """The message says what is missing."""


def _has_tail_call(compiler: list[str], library: Path) -> bool:
    """Without one, glibc would search from behind the library, and not find the library's own call."""
    source = 'int main(void) { return !dlvsym(RTLD_NEXT, "ibv_open_device", "IBVERBS_1.1"); }'
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        shutil.copy(library, Path(folder, "library.so"))  # LD_PRELOAD cannot name every path.
        command = [*compiler, *LANGUAGE, "-include", "dlfcn.h", "-o", "probe", "-xc", "-", "-ldl"]
        subprocess.run(command, input=source.encode(), cwd=folder, check=True)
        return not subprocess.run(["./probe"], cwd=folder, env={"LD_PRELOAD": "./library.so"}).returncode


def compile_to(output: Path, *flags: str) -> None:
    compiler = shlex.split(f"{os.environ.get('CC', 'cc')} {os.environ.get('CFLAGS', '')}")
    try:
        headers = subprocess.run([*compiler, "-E", "-"], input=b"#include <infiniband/verbs.h>", capture_output=True)
    except OSError:
        raise CannotCompile(f"there was no C compiler ({compiler[0]})") from None
    if headers.returncode:
        raise CannotCompile("the rdma-core headers were missing (infiniband/verbs.h)")
    sources = sorted(FOLDER.glob("*/*.c"))
    command = [*compiler, *LANGUAGE, *WARNINGS, *CODE, *flags, "-o", output, *sources, *LINKING]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CannotCompile(f"it did not compile:\n{done.stderr}")
    if not _has_tail_call(compiler, output):
        output.unlink()
        raise CannotCompile("the compiler's flags kept it from ending dlvsym with a tail call")


if __name__ == "__main__":
    try:
        compile_to(Path(sys.argv[1]), *sys.argv[2:])
    except CannotCompile as error:
        sys.exit(f"No preload library: {error}")
