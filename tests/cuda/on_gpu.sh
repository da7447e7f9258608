#!/usr/bin/env bash
# Every check that needs a real GPU, in under 10 minutes and with no network.
#
# usage: tests/cuda/on_gpu.sh [ARCHIVE]
#
# ARCHIVE is the .tar.gz of `./dev package`; without it, the programs on PATH are used. It needs
# compute-sanitizer, and a python3 with PyTorch for CUDA.
set -uo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if (($#)); then
  tar -xf "$1" -C "$work" --strip-components=1 || exit 2
  PATH=$work/bin:$PATH
fi
toolkit=${CUDA_HOME:-/usr/local/cuda}
PATH=$PATH:$toolkit/bin
# PyTorch's wheels bring cuBLAS, NCCL and CUPTI. They come first, since it needs those very versions.
wheels=$(python3 -c 'import glob, nvidia; print(*glob.glob(list(nvidia.__path__)[0] + "/*/lib"), sep=":")' 2>/dev/null)
export LD_LIBRARY_PATH=${wheels:+$wheels:}${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$toolkit/lib64:$toolkit/extras/CUPTI/lib64
cd "$work" || exit 2

# check SECONDS TITLE COMMAND...; the limits add up to less than 10 minutes.
results=()
check() {
  echo "== $2"
  timeout --kill-after=2 "$1" "${@:3}"
  status=$?
  case $status in
    0) results+=("passed  $2") ;;
    124 | 137) results+=("FAILED  $2: stopped after $1 s") ;;
    *) results+=("FAILED  $2") ;;
  esac
}

equivalent() {
  local model=(--model tiny-moe --steps 2 --quiet --overwrite "${@:2}") layout
  read -ra layout <<<"$1"
  rankscope train "${model[@]}" --trace cpu &&
    rankscope train "${model[@]}" "${layout[@]}" --device cuda --trace gpu &&
    rankscope diff cpu gpu
}

# is_named JOB FAULT KIND KERNEL
is_named() {
  rankscope record -o "$2" -- python3 "$1" "$2" 2>&1 | tail -n 3
  rankscope explain "$2"
  rankscope explain "$2" --json | python3 -c '
import json, sys
cause = json.load(sys.stdin)["findings"][0]
sys.exit((cause["kind"], cause["evidence"].get("kernel")) != tuple(sys.argv[1:]))' "$3" "$4"
}
export -f equivalent is_named

check 30 "self-test" rankscope selftest --no-timing
# Without a GPU, all the rest would only fail in longer words.
if ! selftest=$(command -v rankscope-selftest) || ((status == 2)); then exit 2; fi
sanitizer=(compute-sanitizer --error-exitcode 1)
job=$root/tests/cuda/bad_launch.py
check 60 "memcheck" "${sanitizer[@]}" --kernel-name kns=rankscope "$selftest" --no-timing
# With --kernel-name, racecheck fails with an internal error.
check 90 "racecheck" "${sanitizer[@]}" --tool racecheck "$selftest" --no-timing
check 20 "CPU against GPU, fp32" bash -c 'equivalent ""'
check 20 "CPU against GPU, bf16" bash -c 'equivalent "" --bf16'
check 50 "CPU against TP 2, CP 2, EP 2" bash -c 'equivalent "--tp 2 --sp --cp 2 --ep 2"'
check 60 "a bad launch in PyTorch" bash -c "is_named ${job@Q} grid launch-config double_rows"
check 40 "a device fault in PyTorch" bash -c "is_named ${job@Q} address crash double_rows"
check 190 "timings" python3 -u "$root/bench/cuda/compare_gpu.py"

printf '%s\n' "" "${results[@]}"
[[ ${results[*]} != *FAILED* ]]
