#!/usr/bin/env bash
# Trains one model in two layouts, shows them equivalent, then plants a bug and finds it. At a
# terminal with a display, it ends in the viewer.
# usage: ./dev demo
set -euo pipefail
# shellcheck source=samples/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

say "1. Train a small Llama on the built-in sample: on one rank, then on four"
show 0 rankscope train --steps 3 --trace one-rank --overwrite
show 0 rankscope train --steps 3 --tp 2 --cp 2 --trace four-ranks --overwrite

say "2. Compare every tensor of the two runs, from their fingerprints"
show 0 rankscope diff one-rank four-ranks

say "3. Plant a bug that the loss hardly shows: one rank's RoPE output is 1% too large"
show 0 rankscope train --steps 3 --tp 2 --cp 2 --trace buggy --overwrite \
  --inject scale@layers.2.attn.rope,rank=1,value=1.01

say "4. Find it. The trace holds no mark of the injection"
show 1 rankscope diff one-rank buggy

say "The traces are in $PWD. Try: rankscope info, dump or profile on one of them."

# A script or a CI job has nobody to close the window.
if [[ -t 1 && -n ${DISPLAY:-}${WAYLAND_DISPLAY:-} ]] && rankscope view --help &>/dev/null; then
  say "5. Look at it in the viewer. F1 lists the shortcuts; close the window to end the demo"
  printf '\n$ rankscope view one-rank buggy\n'
  # It says why if the display does not work, which is no failure of the demo.
  rankscope view one-rank buggy || (($? == 2))
else
  echo "On a desktop, rankscope view one-rank buggy opens the diff in the viewer."
fi
