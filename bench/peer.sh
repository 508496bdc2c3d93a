# Sourced after scripts/env.sh: builds stock llama.cpp for this processor, once.
# shellcheck shell=bash

peer_source
PEER_BIN=$PEER/build-$CPU_KEY/bin
export PEER PEER_BIN

if [ ! -f "$PEER_BIN/complete" ] || [ ! -x "$PEER_BIN/llama-imatrix" ]; then
    echo "Building llama.cpp in $PEER (about 15 minutes on two cores)" >&2
    cmake -S "$PEER" -B "$PEER/build-$CPU_KEY" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
        -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF >&2
    cmake --build "$PEER/build-$CPU_KEY" --parallel "$(getconf _NPROCESSORS_ONLN)" \
        --target llama-imatrix llama-quantize llama-perplexity llama-tokenize llama-server >&2
    touch "$PEER_BIN/complete"
fi
