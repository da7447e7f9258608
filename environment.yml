# What it takes to build and run Rankscope. ./dev installs this into .dev/build-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gcc=14.4
  - gxx=14.4
  - cmake=4.4
  - ninja=1.13
  - pkg-config
  - ccache=4.14
  - libprotobuf=7.35
  - zstd=1.5.7
  - zstd-static=1.5.7
  - xxhash=0.8.3
  - libhwy=1.4
  - openblas=0.3.34
  - openmpi=5.0.11
  - cli11=2.7
  - fmt=12.1
  - nlohmann_json=3.12
  - simdjson=4.6
  - gtest=1.18
  - benchmark=1.9
