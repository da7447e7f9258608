# Linters, and the Python side of the tests. Kept apart from environment.yml so that a build needs
# no PyTorch, and so that PyTorch's libraries never end up linked into ours.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pytorch-cpu=2.13
  - numpy=2.5
  - transformers=5.17
  - safetensors=0.8
  - pytest=9.1
  - ruff=0.16
  - mypy=1.20
  - shellcheck=0.11
  - clang-tools=22.1
  - clang-22=22.1
