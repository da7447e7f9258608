#!/usr/bin/env bash
# Data tokenised for GPT-2's 50,257 tokens meets a model with 32,005. On a GPU that shows as a
# failing matrix product much later, and with TP above 1 it does not show at all.
# usage: ./dev run samples/wrong_tokenizer.sh [--fixed]
set -euo pipefail
# shellcheck source=samples/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Most ids are small, so the first steps go well.
for document in $(seq 0 11); do
  rare=$((document == 9 ? 50256 : 31000))
  echo "{\"input_ids\": [$(seq -s, "$((document * 40))" "$((document * 40 + 20))"), $rare, $(seq -s, 1 11)]}"
done >data.jsonl
vocabulary=32005
if $fixed; then vocabulary=50257; fi
train_and_explain 1 1 --data-path data.jsonl --vocab-size "$vocabulary" --tp 2 \
  --seq-length 32 --global-batch-size 4 --steps 3
