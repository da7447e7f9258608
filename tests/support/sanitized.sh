#!/usr/bin/env bash
# Runs a command, and fails if a sanitizer reports anything in any of its processes. Their exit codes
# would not tell: many tests expect a program to fail, or to crash.
set -euo pipefail

RANKSCOPE_SANITIZER_REPORTS=$(mktemp -d)
export RANKSCOPE_SANITIZER_REPORTS
trap 'rm -rf "$RANKSCOPE_SANITIZER_REPORTS"' EXIT

# Tests plant crashes and huge allocations, which must end as they do without a sanitizer.
common=log_path=$RANKSCOPE_SANITIZER_REPORTS/report:allocator_may_return_null=1
common+=:handle_segv=0:handle_sigbus=0:handle_sigfpe=0:use_sigaltstack=0
# With GCC, the frames that find a use after return are not aligned for AVX-512.
address=detect_stack_use_after_return=0:detect_container_overflow=0:verify_asan_link_order=0
export ASAN_OPTIONS=$common:$address:${ASAN_OPTIONS:-}
suppressions=$(dirname "$(realpath "$0")")/leaks.supp
export LSAN_OPTIONS=suppressions=\"$suppressions\":print_suppressions=0:${LSAN_OPTIONS:-}
# GCC's UBSan, beside ASan, writes only its summary to the file.
export UBSAN_OPTIONS=$common:print_summary=1:print_stacktrace=1:${UBSAN_OPTIONS:-}
export TSAN_OPTIONS=$common:die_after_fork=0:${TSAN_OPTIONS:-}
# Open MPI would patch functions that ASan has replaced. And its direct copies between ranks overrun
# the receiver's buffer when a test plants collectives of different sizes.
export OMPI_MCA_patcher=^overwrite OMPI_MCA_smsc=^cma

status=0
"$@" || status=$?
if grep -rl '^SUMMARY: ' "$RANKSCOPE_SANITIZER_REPORTS" | xargs --no-run-if-empty cat | grep '' >&2; then
  exit 1
fi
exit $status
