"""Compiles the BPF program. As a script: compiler.py OUTPUT [FLAG]..."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCE = Path(__file__).with_name("trace.bpf.c")
# The object fits x86-64 and arm64 alike. Debian keeps <asm/types.h> where clang does not look for this target.
LANGUAGE = ["-target", "bpfel", "-std=gnu11", "-idirafter", f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}"]
# CO-RE needs the debugging information. A later CPU version has instructions that Linux 5.10 does not take.
CODE = ["-O2", "-g", "-mcpu=v2", "-fno-stack-protector", "-Wall", "-Wextra"]
NO_BUILD_PATHS = [f"-ffile-prefix-map={SOURCE.parent}=.", "-fdebug-compilation-dir=."]


class CannotCompile(Exception):
    """The message says what is missing."""


def compile_to(output: Path, *flags: str) -> None:
    clang = [*shlex.split(os.environ.get("CLANG", "clang")), *LANGUAGE]
    try:
        headers = subprocess.run([*clang, "-E", "-"], input=b"#include <bpf/bpf_helpers.h>", capture_output=True)
    except OSError:
        raise CannotCompile(f"there was no {clang[0]}") from None
    if headers.returncode:
        raise CannotCompile("libbpf's headers were missing (bpf/bpf_helpers.h)")
    done = subprocess.run(
        [*clang, *CODE, *NO_BUILD_PATHS, *flags, "-c", "-o", output, SOURCE],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise CannotCompile(f"it did not compile:\n{done.stderr}")


if __name__ == "__main__":
    try:
        compile_to(Path(sys.argv[1]), *sys.argv[2:])
    except CannotCompile as error:
        sys.exit(f"No tracer: {error}")
