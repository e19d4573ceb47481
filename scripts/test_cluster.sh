#!/usr/bin/env bash
# Installs what it needs, then runs the tests that use real servers and launchers. Arguments go to pytest.
# The S3 server, MinIO from conda-forge, is installed into .s3-server, or into $DPD_S3_SERVER, and runs on loopback.
# SLURM, Open MPI, pdsh and SSH are Debian's packages. They run only in namespaces that the tests make, with settings
# of their own. That takes root; without it, those tests are skipped.
set -euo pipefail
cd "$(dirname "$0")/.."

# Each program that the tests need, and its package.
declare -A packages=(
    [slurmctld]=slurmctld [slurmd]=slurmd [srun]=slurm-client [mpirun.openmpi]=openmpi-bin [pdsh]=pdsh
    [ssh]=openssh-client [sshd]=openssh-server [ip]=iproute2 [nsenter]=util-linux [script]=bsdutils
    [hostname]=hostname
)

install_without_services() (
    # Debian starts a package's service unless this file forbids it, and enables it for the next boot in any case.
    policy=/usr/sbin/policy-rc.d
    new_services=()
    for service in slurmctld slurmd munge ssh; do
        [ -e "/lib/systemd/system/$service.service" ] || new_services+=("$service")
    done
    restore() {
        rm "$policy"
        [ ! -e "$policy.before-tests" ] || mv "$policy.before-tests" "$policy"
        for service in "${new_services[@]}"; do
            [ ! -e "/etc/init.d/$service" ] || update-rc.d "$service" disable
        done
    }
    [ ! -e "$policy" ] || mv "$policy" "$policy.before-tests"
    trap restore EXIT
    printf '#!/bin/sh\nexit 101\n' > "$policy"
    chmod +x "$policy"
    apt-get update --quiet=2
    DEBIAN_FRONTEND=noninteractive apt-get install --quiet=2 --no-install-recommends --no-upgrade --no-remove \
        --option Dpkg::Options::=--force-confold "$@"
)

if [ "$(id -u)" = 0 ]; then
    PATH=$PATH:/usr/sbin:/sbin
    missing=()
    for program in "${!packages[@]}"; do
        command -v "$program" > /dev/null || missing+=("${packages[$program]}")
    done
    if [ ${#missing[@]} -gt 0 ]; then
        if ! command -v apt-get > /dev/null; then
            echo "Install your system's equivalents of these Debian packages: ${missing[*]}" >&2
            exit 1
        fi
        echo "Installing ${missing[*]}."
        install_without_services "${missing[@]}"
    fi
fi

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

# Two at a time, since much of a test is spent waiting for SLURM or for a timeout.
pytest --numprocesses 2 --dist loadfile tests/cluster "$@"
