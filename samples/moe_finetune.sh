#!/usr/bin/env bash
# Fine-tuning an MoE model with TP, SP, PP, EP and Ulysses CP, on packs that are partly padding.
# Five different causes gave one report's symptoms: a NaN, a mask that is not 0 or 1, a dead rank.
# usage: ./dev run samples/moe_finetune.sh empty-shard|local-mean|mask|padding|crash [--fixed]
set -euo pipefail
# shellcheck source=samples/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

case ${1:-} in
  empty-shard) codes=(0 0) fault= ;;
  local-mean) codes=(1 1) fault=local-mean@loss ;;
  mask) codes=(0 1) fault=garbage@loss,rank=5,step=1 ;;
  padding) codes=(1 1) fault=nan-padding@layers.2.attn.core,rank=4,step=1 ;;
  crash) codes=(1 1) fault=segv@layers.2.moe.experts,rank=5,step=1 ;;
  *)
    echo "Name a variant: empty-shard, local-mean, mask, padding or crash." >&2
    exit 2
    ;;
esac

# Long prompts with short answers: the zigzag split gives every counted token to one CP rank.
answer=4
if $fixed && [[ $1 == empty-shard ]]; then answer=30; fi
for sample in $(seq 0 3); do
  last=$((sample + 45))
  prompt=$(for _ in $(seq $((46 - answer))); do printf -- '-100,'; done)
  echo "{\"input_ids\": [$(seq -s, "$sample" "$last")], \"labels\": [$prompt$(seq -s, $((last - answer + 1)) "$last")]}"
done >data.jsonl

inject=()
if [[ -n $fault ]] && ! $fixed; then inject=(--inject "$fault"); fi
train_and_explain "${codes[@]}" --model tiny-moe --data-path data.jsonl --seq-length 64 \
  --global-batch-size 2 --steps 2 --tp 2 --sp --pp 2 --cp 2 --cp-comm-type a2a --ep 4 "${inject[@]}"
