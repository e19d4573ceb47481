#!/usr/bin/env bash
# Installs what it needs, then runs the tests that use a real S3 server on loopback. Arguments go to pytest.
# The server, MinIO from conda-forge, is installed into .s3-server, or into $DPD_S3_SERVER.
set -euo pipefail
cd "$(dirname "$0")/.."

export DPD_S3_SERVER=${DPD_S3_SERVER:-$PWD/.s3-server}
if [ ! -x "$DPD_S3_SERVER/bin/minio" ]; then
    if ! command -v micromamba > /dev/null; then
        echo "micromamba is needed to install the S3 server. Get it from your package manager or from conda-forge" >&2
        echo "(conda install -c conda-forge micromamba), or set DPD_S3_SERVER to a folder that has bin/minio." >&2
        exit 1
    fi
    echo "Installing the S3 server into $DPD_S3_SERVER."
    micromamba create --quiet -y -p "$DPD_S3_SERVER" -c conda-forge minio-server
fi

source scripts/environment.sh
use_environment "[test]"

pytest tests/cluster "$@"
