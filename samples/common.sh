# shellcheck shell=bash
# Shared by the samples. They work in $RANKSCOPE_SAMPLE_FOLDER, or in a new temporary folder.

fixed=false
if [[ ${*: -1} == --fixed ]]; then fixed=true; fi

folder=${RANKSCOPE_SAMPLE_FOLDER:-$(mktemp -d -t rankscope-sample-XXXXXX)}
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

# train_and_explain TRAIN_CODE EXPLAIN_CODE FLAGS...: with --fixed, both codes must be 0.
train_and_explain() {
  local train_code=$1 explain_code=$2
  shift 2
  if $fixed; then train_code=0 explain_code=0; fi
  show "$train_code" rankscope train "$@" --trace trace --overwrite
  show "$explain_code" rankscope explain trace
  say "The trace is in $PWD/trace."
}
