# Sourced after env.sh: finds or installs the real clients and servers that the tests run against.
# shellcheck shell=bash

python_env clients openai==3.76.1 anthropic==2.25.0 jsonschema==4.26.0 pyyaml==6.0.5 \
    playwright==1.66.1 prometheus-client==0.27.0 schemathesis==4.32.5 standardwebhooks==1.4.2 \
    openai-agents==0.30.0 ollama==0.6.5 langchain==1.7.1 langchain-openai==1.8.11 langchain-cohere==0.6.0 \
    litellm==1.116.0 numpy==2.4.6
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
system_package prlimit util-linux

: "${ENGINERY_TEST_CHROMIUM:=$(command -v chromium chromium-browser google-chrome | head -n1 || true)}"
if [ -z "$ENGINERY_TEST_CHROMIUM" ]; then
    system_package chromium chromium
    ENGINERY_TEST_CHROMIUM=$(command -v chromium)
fi

: "${ENGINERY_TEST_SERVERS:=$TOOLS/servers/bin}"
if [ ! -x "$ENGINERY_TEST_SERVERS/gitea" ] || [ ! -x "$ENGINERY_TEST_SERVERS/weed" ]; then
    conda_env servers "install micromamba, or put the programs gitea and weed into a folder and name it in ENGINERY_TEST_SERVERS" \
        gitea=1.25 seaweedfs=4.18
    ENGINERY_TEST_SERVERS=$TOOLS/servers/bin
fi

kubernetes_programs

peer_source
export ENGINERY_TEST_TEMPLATES=$PEER/models/templates

agents="@openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358 opencode-ai@1.19.5"
export ENGINERY_TEST_AGENTS=$TOOLS/agents/node_modules/.bin
if ! command -v npm >/dev/null; then
    [ -x "$TOOLS/node/bin/npm" ] || conda_env node "install micromamba, or Node.js with npm" nodejs=22
    PATH=$PATH:$TOOLS/node/bin
fi
if [ "$(cat "$TOOLS/agents/installed" 2>/dev/null)" != "$agents" ]; then
    echo "Installing $agents into $TOOLS/agents" >&2
    mkdir -p "$TOOLS/agents"
    # shellcheck disable=SC2086
    npm install --silent --no-fund --no-audit --prefix "$TOOLS/agents" $agents >&2 ||
        missing "npm could not install $agents" "check the network, then run this command again"
    echo "$agents" >"$TOOLS/agents/installed"
fi

# PyPI's torch would bring gigabytes of CUDA. The packers' own requirements are for a GPU too.
libraries="transformers==5.27.1 peft==0.22.0 sentence-transformers==6.3.0 compressed-tensors==0.21.0 \
sentencepiece==0.2.3 tiktoken==0.14.0 gguf==0.19.0 protobuf==7.37.1"
packers="autoawq==0.2.7.post3 gptqmodel==7.7.0 nvidia-modelopt==0.11.2"
export ENGINERY_TEST_MAKER=$TOOLS/checkpoints/bin/python
if [ "$(cat "$TOOLS/checkpoints/installed" 2>/dev/null)" != "$libraries $packers" ]; then
    conda_env checkpoints "install micromamba" python=3.11 pytorch-cpu=2.13 pip
    pip=("$ENGINERY_TEST_MAKER" -m pip install --quiet --disable-pip-version-check --root-user-action ignore)
    # shellcheck disable=SC2086
    { "${pip[@]}" $libraries && "${pip[@]}" --no-deps llama-models==0.3.0 &&
        "${pip[@]}" --no-deps --target "$TOOLS/checkpoints/packers" $packers; } >&2 ||
        missing "pip could not install $libraries $packers" "check the network, then run this command again"
    echo "$libraries $packers" >"$TOOLS/checkpoints/installed"
fi
readers="megatron-core==0.16.1 optimum-neuron==0.4.5"
if [ "$(cat "$TOOLS/checkpoints/readers/installed" 2>/dev/null)" != "$readers" ]; then
    # shellcheck disable=SC2086
    "$ENGINERY_TEST_MAKER" -m pip install --quiet --disable-pip-version-check --root-user-action ignore --upgrade \
        --no-deps --ignore-requires-python --target "$TOOLS/checkpoints/readers" $readers >&2 ||
        missing "pip could not install $readers" "check the network, then run this command again"
    echo "$readers" >"$TOOLS/checkpoints/readers/installed"
fi
made=$(cat "$ROOT"/tests/checkpoints/*.py "$ROOT"/engine/gate/text/* "$TOOLS/checkpoints/installed" | cksum | cut -d' ' -f1)
ENGINERY_TEST_CHECKPOINTS=$TOOLS/checkpoints/made-$made
if [ ! -d "$ENGINERY_TEST_CHECKPOINTS" ]; then
    echo "Making the tests' checkpoints in $ENGINERY_TEST_CHECKPOINTS" >&2
    aside=$(mktemp -d "$TOOLS/checkpoints/making-XXXXXX")
    cache=$TOOLS/checkpoints/groups-$(cksum <"$TOOLS/checkpoints/installed" | cut -d' ' -f1)
    "$ENGINERY_TEST_MAKER" -B "$ROOT/tests/checkpoints/make.py" "$aside" --cache "$cache" >&2 ||
        missing "the checkpoints could not be made" "see above"
    mv "$aside" "$ENGINERY_TEST_CHECKPOINTS"
fi
export ENGINERY_TEST_CHROMIUM ENGINERY_TEST_SERVERS ENGINERY_TEST_CHECKPOINTS
