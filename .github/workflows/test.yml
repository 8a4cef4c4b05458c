name: test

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
  test:
    runs-on: ubuntu-24.04
    # Debian, whose chromium is a plain package, and root, as .ci/run has them.
    container:
      image: python:3.11-bookworm
      # The tests mount overlays and make network namespaces. An overlay cannot lie on the container's own.
      options: --privileged --init --shm-size 2g --tmpfs /tmp:exec
    timeout-minutes: 60
    env:
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - name: Install a browser for the HTML report, and ip for several machines
        run: |
          apt-get update -qq
          DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium iproute2
      - run: make test
