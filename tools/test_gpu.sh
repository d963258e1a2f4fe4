#!/usr/bin/env bash
# Runs the named stages of `make test-gpu`, on a machine with an NVIDIA GPU and no network. It
# installs nothing: $PYTHON must have the build's and the tests' packages already.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

python=${PYTHON:-python3}
device=${GPU_DEVICE:-cuda:0}
logs=${GPU_LOGS:-build/gpu/logs}
folder=$PWD/build/gpu
# The build and any one other stage end within ten minutes together.
build_seconds=${GPU_BUILD_SECONDS:-230}
stage_seconds=${GPU_STAGE_SECONDS:-350}

export PYTHONPATH=$folder/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
export STRIDEWISE_CACHE_DIR=$PWD/build/kernel_caches/stridewise

refuse() {
  echo "make test-gpu: $*" >&2
  exit 1
}

stage_build() {
  [ -d .prepared/highway ] ||
    refuse "there is no .prepared; run make prepare-gpu where there is a network, and bring it"
  "$python" -m pip install --verbose --no-index --no-build-isolation --no-deps --upgrade \
    --target "$folder/site" -C build-dir="$folder/cmake" \
    -C cmake.define.CMAKE_DISABLE_FIND_PACKAGE_hwy=ON . &&
    "$python" -m stridewise devices
}

stage_tests() {
  local pytest=("$python" -m pytest -q --device "$device" --thorough --dist worksteal --tb short)
  local cores status=0
  cores=$(getconf _NPROCESSORS_ONLN)
  export STRIDEWISE_BUILD_DIR=$folder/cmake
  "${pytest[@]}" --numprocesses "$cores" tests/python/test_table.py || status=1
  # Fewer workers, because some of these tests take 4 GiB of the GPU's memory each.
  "${pytest[@]}" --numprocesses $((cores < 8 ? cores : 8)) --ignore tests/python/test_table.py ||
    status=1
  return $status
}

stage_sanitizer() {
  command -v compute-sanitizer >/dev/null || refuse "compute-sanitizer is not on the PATH"
  local tools=(memcheck racecheck synccheck initcheck) processes=() status=0 tool index
  for tool in "${tools[@]}"; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 \
      "$python" tests/python/samples.py "$device" >"$logs/$tool.log" 2>&1 &
    processes+=($!)
  done
  for index in "${!tools[@]}"; do
    wait "${processes[index]}" || status=1
    echo "${tools[index]}: $(tail -n 2 "$logs/${tools[index]}.log" | tr '\n' ' ')"
  done
  return $status
}

stage_bench() {
  "$python" -m stridewise bench --device "$device"
}

# `timeout` takes a program, so the script calls itself for each stage.
if [ "${1:-}" = --inside ]; then
  if [ "$2" != build ]; then
    "$python" -m stridewise ops --device "$device" >/dev/null || refuse "cannot use $device"
  fi
  "stage_$2"
  exit
fi

for stage in "$@"; do
  declare -F "stage_$stage" >/dev/null ||
    refuse "expected build, tests, sanitizer or bench, got '$stage'"
  # Said before the build, and not minutes later. A driver named by hand is taken on trust.
  if [ "$stage" != build ] && [ -z "${STRIDEWISE_CUDA_LIBRARY_PATH:-}" ]; then
    nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU' ||
      refuse "nvidia-smi finds no NVIDIA GPU here. make test needs none."
  fi
done

mkdir -p "$logs" || exit
failed=0 summary=()
for stage in "$@"; do
  seconds=$([ "$stage" = build ] && echo "$build_seconds" || echo "$stage_seconds")
  SECONDS=0
  timeout --kill-after 5 "$seconds" "tools/$(basename "$0")" --inside "$stage" </dev/null 2>&1 |
    tee "$logs/$stage.log"
  case ${PIPESTATUS[0]} in
    0) outcome=passed ;;
    124 | 137) outcome="FAILED: out of time" failed=1 ;;
    *) outcome=FAILED failed=1 ;;
  esac
  summary+=("$stage: $outcome after $SECONDS s; see $logs/$stage.log")
  # Time on a GPU is scarce, so one failure does not cost the later stages their turn.
  if [ "$stage" = build ] && [ $failed = 1 ]; then break; fi
done
printf '%s\n' "${summary[@]}"
exit $failed
