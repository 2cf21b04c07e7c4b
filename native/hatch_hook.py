"""Puts the preload library and the BPF program in the wheel, or for each a note that says why it is not there."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Each file, with its compiler and what it is for.
PRODUCTS = {
    "librdmad-run.so": ("native/preload/compiler.py", "`rdmactl run`"),
    "trace.bpf.o": ("native/trace/compiler.py", "Tracing"),
}


class NativeParts(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        is_in_place = version == "editable"
        for name, (script, purpose) in PRODUCTS.items():
            compiler = runpy.run_path(str(Path(self.root, script)))
            made = Path(f"{self.root}/daemon/rdmad" if is_in_place else self._scratch.name, name)
            try:
                compiler["compile_to"](made)
            except compiler["CannotCompile"] as error:
                self.app.display_warning(f"{purpose} is left out, as {error}")
                made = made.with_suffix(".missing")
                made.write_text(str(error))
            if not is_in_place:
                build_data["force_include"][str(made)] = f"rdmad/{made.name}"
            if not is_in_place and made.suffix == ".so":
                platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
