name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true
jobs:
  checks:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm # .ci/run installs Debian 12's compilers, as root
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: .ci/run
