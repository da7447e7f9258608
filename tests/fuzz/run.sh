# shellcheck shell=bash disable=SC2154
# The body of ./dev fuzz, which sources this file and sets its variables.

fuzz() {
  local targets=(checkpoint container dataset logs pickle ring script) seconds=${2:-600}
  local name folder triple flags status
  if [[ ${1:-all} != all ]]; then
    [[ " ${targets[*]} " == *" $1 "* ]] || fail "the fuzz targets are: all ${targets[*]}"
    targets=("$1")
  fi
  [[ $seconds =~ ^[1-9][0-9]*$ ]] || fail "give the time as a number of seconds, not $seconds"
  ensure_env "$fuzz_env" "$root/environment-fuzz.yml"
  triple=$("$build_env/bin/gcc" -dumpmachine)
  # Clang 18 changed how it names some templates, and the libraries were built by GCC.
  flags="--target=$triple --gcc-toolchain=$build_env --sysroot=$build_env/$triple/sysroot"
  flags+=" -O1 -fclang-abi-compat=17"
  use_sanitizer fuzzer -DRANKSCOPE_BUILD_{RUNTIME,VIEWER,CUDA}=OFF -DCMAKE_{C,CXX}_FLAGS="$flags" \
    -DCMAKE_C_COMPILER="$fuzz_env/bin/clang-22" -DCMAKE_CXX_COMPILER="$fuzz_env/bin/clang++-22" \
    -DCMAKE_{C,CXX}_COMPILER_LAUNCHER= -DCMAKE_BUILD_RPATH="$build_env/lib"
  build_targets "${targets[@]/#/fuzz-}"
  export ASAN_SYMBOLIZER_PATH=$fuzz_env/bin/llvm-symbolizer-22 UBSAN_OPTIONS=print_stacktrace=1
  # The default quarantine would take most of the memory limit.
  export ASAN_OPTIONS=quarantine_size_mb=32:detect_container_overflow=0:handle_abort=1
  # Every input becomes files.
  if [[ -w /dev/shm ]]; then export TMPDIR=/dev/shm; fi
  for name in "${targets[@]}"; do
    folder=$root/.dev/fuzz/$name
    mkdir -p "$folder/corpus"
    status=0
    (
      cd "$folder"
      # A limit on CPU time gives the same effort on a busy machine. It ends the run with SIGXCPU.
      ulimit -S -t "$seconds"
      exec "fuzz-$name" corpus -max_len=8192 -timeout=30 -rss_limit_mb=1024 -print_final_stats=1
    ) 2>"$folder/log" || status=$?
    if ((status != 0)); then
      tail -n 80 "$folder/log" >&2
      echo "fuzz: $name failed. To see it again: $build/bin/fuzz-$name $folder/FILE" >&2
      return 1
    fi
    echo "fuzz: $name: nothing found; $(grep '^#[0-9]' "$folder/log" | tail -n 1)"
  done
}
