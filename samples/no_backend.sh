#!/usr/bin/env bash
# No attention back end accepts packed bf16 input with 16 heads of size 256 in 2 query groups.
# usage: ./dev run samples/no_backend.sh [--fixed]
set -euo pipefail
# shellcheck source=samples/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

seq 1 5000 | tr '\n' ' ' >one-long-document.txt
model=(--bf16 --num-layers 1 --num-attention-heads 16 --num-query-groups 2 --kv-channels 256)
job=(--data-path one-long-document.txt --global-batch-size 1 --steps 1)
if $fixed; then
  say "On sm_90, flash attention takes these heads (on a shorter pack here, to be quick)"
  train_and_explain 0 0 "${model[@]}" "${job[@]}" --target sm_90 --seq-length 256
else
  say "On sm_75, every back end refuses, each for reasons of its own"
  train_and_explain 1 1 "${model[@]}" "${job[@]}" --target sm_75 --seq-length 17000
fi
