# shellcheck shell=bash disable=SC2034
# How the build and its lock reach conda-forge.

machine=$(uname -m)
platform=linux-${machine/x86_/}
lock=deploy/packages/$platform.lock
export MAMBA_ROOT_PREFIX=${XDG_CACHE_HOME:-$HOME/.cache}/rdmad-packages

conda_create() { # FOLDER [OPTION]... PACKAGE...
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}
