#!/usr/bin/env bash
# Runs Vulkan tests on Debian's lavapipe and on conda-forge's, which has cooperative matrices, at subgroup sizes 4, 8
# and 16.
#
#     tools/check_drivers.sh [PYTEST_ARGUMENT]...
#
# It needs mesa-vulkan-drivers, vulkan-validationlayers and micromamba, after the README's test command.
set -euo pipefail
cd "$(dirname "$0")/.."
newer=$PWD/build/lavapipe

# Debian's validation layer is older than cooperative matrices, so the newer driver gets a layer of its own.
[ -e "$newer" ] ||
  micromamba create --quiet --yes --prefix "$newer" --channel conda-forge mesa-lavapipe vulkan-validation-layers
export MINILLM_REQUIRE_VULKAN=1
for prefix in /usr "$newer"; do
  export VK_LAYER_PATH=$prefix/share/vulkan/explicit_layer.d LD_LIBRARY_PATH=$prefix/lib
  for bits in 128 256 512; do # a subgroup is the floats in one vector
    export VK_DRIVER_FILES=$prefix/share/vulkan/icd.d/lvp_icd.$(uname -m).json LP_NATIVE_VECTOR_WIDTH=$bits
    .venv/bin/minillm run --list-devices
    .venv/bin/pytest -q -n auto -m "" "${@:-tests/backends/vulkan}"
  done
done
