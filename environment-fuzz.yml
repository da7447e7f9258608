# Clang and libFuzzer, for ./dev fuzz. The libraries are those of environment.yml.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-22=22.1
  - compiler-rt22=22.1
  - llvm-tools-22=22.1
