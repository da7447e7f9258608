#!/usr/bin/env bash
# Fused RoPE fails with an invalid launch configuration once CP is above 1, because cu_seqlens is
# built from the position ids after the split.
# usage: ./dev run samples/rope_under_cp.sh [--fixed]
set -euo pipefail
# shellcheck source=samples/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

job=(--steps 1 --seq-length 64 --global-batch-size 2 --target sm_90)
fault=(--inject local-boundaries@batch)
if $fixed; then fault=(); fi
train_and_explain 1 1 "${job[@]}" --cp 2 "${fault[@]}"

say "A diff against CP 1 agrees"
show 0 rankscope train "${job[@]}" --trace one-rank --overwrite --quiet
show "$($fixed && echo 0 || echo 1)" rankscope diff one-rank trace
