# Sourced after test-tools.sh: installs the large clients, which only the slow suite runs.
# shellcheck shell=bash

# Each has a folder of its own in here, because their requirements conflict.
export ENGINERY_TEST_LARGE_CLIENTS=$TOOLS/large-clients

# large_client NAME REQUIREMENT...: installs with uv, which is many times as fast as pip for hundreds of packages.
large_client() {
    local name=large-clients/$1
    shift
    [ "$(cat "$TOOLS/$name/installed" 2>/dev/null)" = "$*" ] && return
    python_env uv uv==0.14.0
    # PyPI's torch would bring gigabytes of CUDA, so conda-forge's is there first.
    conda_env "$name" "install micromamba" python=3.11 pytorch-cpu=2.13
    echo "Installing $* into $TOOLS/$name" >&2
    "$TOOLS/uv/bin/uv" pip install --quiet --python "$TOOLS/$name/bin/python" "$@" >&2 ||
        missing "uv could not install $*" "check the network, then run this command again"
    echo "$*" >"$TOOLS/$name/installed"
}
large_client measuring 'lm-eval[api]==0.4.13' guidellm==0.8.1
large_client open-webui open-webui==0.12.4
