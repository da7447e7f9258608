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
# PyTorch's wheels bring cuBLAS, NCCL and CUPTI to machines whose toolkit lacks them.
wheels=$(python3 -c 'import glob, nvidia; print(*glob.glob(nvidia.__path__[0] + "/*/lib"), sep=":")' 2>/dev/null)
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64${wheels:+:$wheels}
cd "$work" || exit 2

# check SECONDS TITLE COMMAND...; the limits add up to less than 10 minutes.
results=()
check() {
  echo "== $2"
  if timeout --kill-after=2 "$1" "${@:3}"; then results+=("passed  $2"); else results+=("FAILED  $2"); fi
}

equivalent() {
  local model=(--model tiny-moe --steps 2 --quiet --overwrite "${@:2}") layout
  read -ra layout <<<"$1"
  rankscope train "${model[@]}" --trace cpu &&
    rankscope train "${model[@]}" "${layout[@]}" --device cuda --trace gpu &&
    rankscope diff cpu gpu
}

bad_launch_is_named() {
  rankscope record -o bad-launch -- python3 "$1" 2>&1 | tail -n 3
  rankscope explain bad-launch
  rankscope explain bad-launch --json | python3 -c '
import json, sys
cause = json.load(sys.stdin)["findings"][0]
sys.exit(cause["kind"] != "launch-config" or "double_rows" not in json.dumps(cause))'
}
export -f equivalent bad_launch_is_named

selftest=$(command -v rankscope-selftest)
check 40 "self-test" rankscope selftest --no-timing
check 70 "memcheck" compute-sanitizer --error-exitcode 1 "$selftest" --no-timing
check 110 "racecheck" compute-sanitizer --error-exitcode 1 --tool racecheck "$selftest" --no-timing
check 25 "CPU against GPU, fp32" bash -c 'equivalent ""'
check 25 "CPU against GPU, bf16" bash -c 'equivalent "" --bf16'
check 60 "CPU against TP 2, CP 2, EP 2" bash -c 'equivalent "--tp 2 --sp --cp 2 --ep 2"'
check 60 "a bad launch in PyTorch" bash -c "bad_launch_is_named ${root@Q}/tests/cuda/bad_launch.py"
check 180 "timings" python3 "$root/bench/cuda/compare_gpu.py"

printf '%s\n' "" "${results[@]}"
[[ ${results[*]} != *FAILED* ]]
