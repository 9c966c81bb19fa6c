name: test
on: push

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # A checkout or submodule of kernelpkg. OWNER/kernelpkg@REF works too.
      - uses: ./third_party/kernelpkg
        with:
          lock: kernelpkg.lock
          registry: https://kernels.example.com
          arch: "9.0"
          cuda: "13.0"
      - run: python3 -m kernelpkg status --lock kernelpkg.lock --arch 9.0
