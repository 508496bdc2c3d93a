# Sourced after env.sh: finds or installs the real clients and servers that the tests run against.
# shellcheck shell=bash

python_env clients openai==3.76.1 jsonschema==4.26.0 pyyaml==6.0.5 \
    playwright==1.66.1 prometheus-client==0.27.0 standardwebhooks==1.4.2
export ENGINERY_TEST_PYTHON=$TOOLS/clients/bin/python

# system_package PROGRAM PACKAGE: only root can install one; others are told what to.
system_package() {
    command -v "$1" >/dev/null && return
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        echo "Installing $2" >&2
        { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$2"; } >/dev/null || true
    fi
    command -v "$1" >/dev/null || missing "the tests need $1" "on Debian: apt-get install $2"
}
system_package git git
system_package ssh openssh-client
system_package openssl openssl
system_package unshare util-linux

: "${ENGINERY_TEST_CHROMIUM:=$(command -v chromium chromium-browser google-chrome | head -n1 || true)}"
if [ -z "$ENGINERY_TEST_CHROMIUM" ]; then
    system_package chromium chromium
    ENGINERY_TEST_CHROMIUM=$(command -v chromium)
fi

: "${ENGINERY_TEST_SERVERS:=$TOOLS/servers/bin}"
if [ ! -x "$ENGINERY_TEST_SERVERS/gitea" ] || [ ! -x "$ENGINERY_TEST_SERVERS/weed" ]; then
    conda=$(command -v micromamba mamba conda | head -n1 || true)
    [ -n "$conda" ] || missing "the tests need Gitea and SeaweedFS, and there is no micromamba to install them" \
        "install micromamba, or put the programs gitea and weed into a folder and name it in ENGINERY_TEST_SERVERS"
    echo "Installing Gitea and SeaweedFS into $TOOLS/servers" >&2
    rm -rf "$TOOLS/servers"
    "$conda" create --quiet --yes --prefix "$TOOLS/servers" --override-channels --channel conda-forge \
        gitea=1.25 seaweedfs=4.18 >&2 || missing "Gitea and SeaweedFS could not be installed" "check the network"
    ENGINERY_TEST_SERVERS=$TOOLS/servers/bin
fi
export ENGINERY_TEST_CHROMIUM ENGINERY_TEST_SERVERS
