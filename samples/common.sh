# shellcheck shell=bash
# Shared by the samples. Moves into the folder given as the first argument, or into a new one.

samples=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export samples
folder=${1:-$(mktemp -d -t rankscope-sample-XXXXXX)}
mkdir -p "$folder"
cd "$folder" || exit 2

say() {
  if [[ -t 1 ]]; then printf '\n\033[1m%s\033[0m\n' "$1"; else printf '\n%s\n' "$1"; fi
}

# show CODE COMMAND...: prints a command and runs it. Any other exit code ends the sample.
show() {
  local expected=$1 code=0
  shift
  printf '\n$ %s\n' "$*"
  "$@" || code=$?
  if ((code != expected)); then
    echo "The command exited with $code, and the sample expects $expected." >&2
    exit 3
  fi
}
