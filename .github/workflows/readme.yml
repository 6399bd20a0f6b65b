# The README's two commands, on each system, with the oldest and the newest Python and Numba.
name: README

on: [push, pull_request]

permissions:
  contents: read

jobs:
  commands:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.10", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Hold Numba at the oldest supported version
        if: matrix.python == '3.10'
        run: |
          echo "numba==0.62.*" > oldest.txt
          echo "PIP_CONSTRAINT=oldest.txt" >> "$GITHUB_ENV"
      - name: Install, answer and test
        run: |
          grep '^python3 -m venv' README.md > commands.sh
          if [ "$RUNNER_OS" = Windows ]; then sed -i 's|^python3|python|; s|\.venv/bin/|.venv/Scripts/|g' commands.sh; fi
          while read -r command; do bash -c "$command" < /dev/null; done < commands.sh
