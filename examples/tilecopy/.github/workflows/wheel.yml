name: wheel
on: push

jobs:
  wheel:
    runs-on: ubuntu-latest # it has no GPU, and needs none
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the tools
        # A checkout or submodule of kernelpkg.
        run: python -m pip install './third_party/kernelpkg[nvcc,torch]' hatchling pytest
      - name: Vendor the kernels
        run: kernelpkg build tilecopy/transpose --vendor
      - name: Build the wheel
        run: python -m pip wheel --no-deps --no-build-isolation --wheel-dir dist .
      - name: Test the installed wheel
        env:
          KERNELPKG_ARCH: "9.0"
          KERNELPKG_ON_MISS: error
          KERNELPKG_CACHE: empty-cache
        run: |
          python -m pip install --no-deps --target installed dist/*.whl
          kernelpkg verify installed/tilecopy/transpose
          cd installed
          python -c 'import tilecopy; assert tilecopy.module.ready, tilecopy.module.reason'
          python -m pytest ../tests
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist
