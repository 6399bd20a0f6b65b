#!/usr/bin/env bash
# Runs the tests on Windows Python under Wine.
#
#     tools/check_windows.sh [PYTEST_ARGUMENT]...
#
# For x86-64 Debian 12 with wine, wine64, binutils-mingw-w64-x86-64 and micromamba, after the README's test command.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/build/windows # keeps Python and Wine's files between runs

# Wine's own C runtime lacks functions that NumPy calls, and its debugger would wait for ever after a crash.
export WINEPREFIX=$root/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d;mscoree=d;mshtml=d"
if [ ! -e "$root/ready" ]; then
  rm -rf "$root" && mkdir -p "$root"
  micromamba create --quiet --yes --prefix "$root/python" --channel conda-forge --platform win-64 python=3.11
  # pip reads markers for the system that it runs on, so what Windows needs besides is named here.
  .venv/bin/pip install --quiet --target "$root/python/Lib/site-packages" --only-binary :all: --python-version 3.11 \
    --platform win_amd64 ".[test]" colorama tzdata
  rm -r "$root/python/Lib/site-packages/minillm"
  # Wheels written in Rust take random bytes from a library that Wine 8 lacks. This one forwards to RtlGenRandom.
  echo "EXPORTS ProcessPrng = advapi32.SystemFunction036" >"$root/random.def"
  x86_64-w64-mingw32-ld --shared --entry 0 -o "$root/python/bcryptprimitives.dll" "$root/random.def"
  wine winecfg -v win10
  touch "$root/ready"
fi

export WINEPATH="Z:$root/python;Z:$root/python/Library/bin" PYTHONPATH=Z:$PWD
# Wine 8 says that it made a symbolic link and makes none. By default, Windows lets users make none either.
export HF_HUB_DISABLE_SYMLINKS=1
# Python needs pipes for its standard streams there.
true | wine "$root/python/python.exe" -m pytest "$@" 2>&1 | cat
