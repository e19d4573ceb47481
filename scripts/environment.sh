# Sourced by the other scripts: `use_environment [extras]` makes a virtual environment with the tested versions
# in .venv, or in $DPD_VENV, and activates it. It installs again only when the requirements have changed.

use_environment() {
    local extras=${1:-} venv=${DPD_VENV:-$PWD/.venv} python=${PYTHON:-python3}
    local stamp="$venv/.installed" wanted
    wanted="$PWD $(cat pyproject.toml constraints.txt | cksum)"
    if [ ! -x "$venv/bin/python" ]; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            { echo "Python 3.11 or later is needed. Set PYTHON to one." >&2; exit 1; }
        "$python" -m venv "$venv"
    fi
    export VIRTUAL_ENV=$venv PATH="$venv/bin:$PATH"
    # Modules are compiled when they are first imported, and kept. Compiling all that is installed takes minutes.
    unset PYTHONDONTWRITEBYTECODE
    if ! grep -qsF "$wanted $extras" "$stamp"; then
        echo "Installing into $venv. The first time takes a few minutes."
        # Torch first and alone, so that pip keeps the build that it finds for this machine.
        python -m pip install --quiet --no-compile "$(grep '^torch==' constraints.txt)"
        python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".$extras"
        [ "$extras" != "[test]" ] || install_streaming_libraries
        echo "$wanted $extras" > "$stamp"
    fi
}

# Without what they ask for: torchvision, the clients of four clouds, and older versions of numpy and transformers.
install_streaming_libraries() {
    python -m pip install --quiet --no-compile --no-deps --constraint constraints.txt litdata mosaicml-streaming
}
