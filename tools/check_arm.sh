#!/usr/bin/env bash
# Runs the three Arm instruction sets under emulation, against the recorded bits of every family and format.
#
#     tools/check_arm.sh [CASE]...
#
# For x86-64 Debian 12 with qemu-user and mmdebstrap, as root. All the cases take about ten minutes.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/build/arm # keeps Debian's Arm Python between runs
cases=("$@")

if [ ! -e "$root/ready" ]; then
  rm -rf "$root" && mkdir -p "$root"
  mmdebstrap --quiet --variant=extract --architectures=arm64 --include=python3,libstdc++6 bookworm "$root"
  .venv/bin/pip install --quiet --target "$root/packages" --only-binary :all: --python-version 3.11 \
    --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 \
    gguf numba platformdirs psutil regex typing_extensions xxhash
  touch "$root/ready"
fi

export PYTHONPATH=$root/packages MINILLM_CACHE=$root/cache
run() {
  MINILLM_ISA=$1 qemu-aarch64 -cpu "$2" -L "$root" "$root/usr/bin/python3.11" -m tests.arch.recorded_bits "${cases[@]}"
}
run neon neoverse-n1 &
neon=$!
run i8mm max &
i8mm=$!
run portable cortex-a53
wait "$neon"
wait "$i8mm"
