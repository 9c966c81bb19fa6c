name: Pre-warm GPU kernels
description: Restore, download and verify the kernel bundles that a lock file pins. Needs no GPU.

inputs:
  lock:
    description: The lock file, relative to the workspace.
    default: kernelpkg.lock
  registry:
    description: Registries, in order, separated by commas.
    required: true
  arch:
    description: The GPU archs to prepare for, such as "9.0 10.0".
    required: true
  cuda:
    description: The CUDA version of the hosts, such as "13.0".
    default: ""

outputs:
  path:
    description: The warm cache. Later steps also get it as KERNELPKG_CACHE.
    value: ${{ steps.prepare.outputs.path }}

runs:
  using: composite
  steps:
    - name: Install kernelpkg
      shell: bash
      run: python3 -m kernelpkg --version 2>/dev/null || python3 -m pip install --quiet "$GITHUB_ACTION_PATH"

    - name: Name the cache
      id: prepare
      shell: bash
      env:
        LOCK: ${{ inputs.lock }}
        HOSTS: ${{ inputs.arch }} ${{ inputs.cuda }}
      run: |
        digest=$({ cat -- "$LOCK" && echo "$HOSTS"; } | sha256sum | cut -c-32)
        echo "key=kernelpkg-$RUNNER_ARCH-$digest" >> "$GITHUB_OUTPUT"
        echo "path=$RUNNER_TEMP/kernelpkg" >> "$GITHUB_OUTPUT"
        echo "KERNELPKG_CACHE=$RUNNER_TEMP/kernelpkg" >> "$GITHUB_ENV"

    - name: Restore the cache
      uses: actions/cache@v4
      with:
        key: ${{ steps.prepare.outputs.key }}
        path: ${{ steps.prepare.outputs.path }}

    - name: Download and verify
      shell: bash
      env:
        KERNELPKG_LOCK: ${{ inputs.lock }}
        KERNELPKG_REGISTRY: ${{ inputs.registry }}
        KERNELPKG_ARCH: ${{ inputs.arch }}
        KERNELPKG_CUDA: ${{ inputs.cuda }}
      run: python3 -m kernelpkg prewarm
