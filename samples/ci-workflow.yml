# A GitHub Actions workflow for a project that keeps a golden trace in tests/golden, made by:
#   rankscope train --steps 1 --global-batch-size 1 --trace tests/golden
# It expects Rankscope's sources in third_party/rankscope.
name: layouts
on: [pull_request]
jobs:
  diff:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        layout: ["--tp 2", "--cp 2", "--tp 2 --sp --pp 2"]
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: mamba-org/setup-micromamba@v2
      - name: Build Rankscope
        run: |
          third_party/rankscope/dev build
          echo "$PWD/third_party/rankscope/.dev/build/bin" >> "$GITHUB_PATH"
      - name: Train
        run: rankscope train --steps 1 --global-batch-size 1 ${{ matrix.layout }} --trace run
      # Exit code 2, too little evidence, fails the job as a divergence does.
      - name: Compare with the golden trace
        run: rankscope diff tests/golden run --junit diff.xml --html diff.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: diff-${{ strategy.job-index }}
          path: diff.*
