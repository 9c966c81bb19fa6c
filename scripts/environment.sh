# Sourced by the other scripts: makes .venv if need be, and defines `install`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [ ! -x .venv/bin/pip ]; then
  for python in python3 python3.13 python3.12 python3.11 ""; do
    [ -n "$python" ] || { echo "error: kernelpkg needs Python 3.11 or newer" >&2; exit 1; }
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  "$python" -m venv .venv
fi
export PATH="$PWD/.venv/bin:$PATH"
unset PYTHONDONTWRITEBYTECODE  # or each of thousands of short processes compiles the package anew

# Runs pip, unless it has already run with these arguments and requirements.
install() {
  local stamp
  stamp=.venv/installed-$(cat pyproject.toml tests/requirements.txt <(echo "$@") | sha256sum | cut -c-16)
  if [ ! -e "$stamp" ]; then
    echo "pip install $*" >&2
    pip install --quiet --no-compile "$@"  # little of torch and Ray is ever imported
    touch "$stamp"
  fi
}

install_test_tools() {
  install --editable ".[library,nvcc,ray,s3]" --requirement tests/requirements.txt
  python -c 'import triton' 2>/dev/null || install --no-deps triton==3.6.0  # a CPU torch has none

  # Programs that pip does not have. The tests that need one skip without it.
  if [ ! -x .tools/conda/bin/weed ]; then
    if conda=$(command -v micromamba || command -v mamba || command -v conda); then
      "$conda" create --quiet --yes --prefix "$PWD/.tools/conda" --channel conda-forge seaweedfs actionlint
    else
      echo "warning: with no micromamba or conda, the S3 and actionlint tests will skip" >&2
    fi
  fi
  export PATH="$PATH:$PWD/.tools/conda/bin"
}
