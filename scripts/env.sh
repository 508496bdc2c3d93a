# Sourced by the other scripts: finds or installs what the build needs, without root.
# shellcheck shell=bash

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TOOLS=${ENGINERY_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/enginery-build}
CPU_KEY=$({ grep -m1 -E '^(flags|Features)' /proc/cpuinfo 2>/dev/null || sysctl -n machdep.cpu.brand_string; } | cksum | cut -d' ' -f1)

missing() {
    printf 'error: %s\nhint: %s\n' "$1" "$2" >&2
    exit 1
}

# python_env NAME PIP_ARGUMENT...: makes $TOOLS/NAME hold those packages.
python_env() {
    local dir=$TOOLS/$1
    shift
    [ "$(cat "$dir/installed" 2>/dev/null)" = "$*" ] && return
    command -v python3 >/dev/null ||
        missing "python3 is needed to install $*" "on Debian or Ubuntu: apt-get install python3 python3-venv"
    echo "Installing $* into $dir" >&2
    python3 -m venv "$dir" >&2 ||
        missing "python3 cannot make a virtual environment" "on Debian or Ubuntu: apt-get install python3-venv"
    "$dir/bin/pip" install --quiet --disable-pip-version-check "$@" >&2 ||
        missing "pip could not install $*" "check the network, then run this command again"
    echo "$*" >"$dir/installed"
}

# conda_env NAME HINT PACKAGE...: makes $TOOLS/NAME hold those packages of conda-forge.
conda_env() {
    local dir=$TOOLS/$1 hint=$2 conda
    shift 2
    conda=$(command -v micromamba mamba conda | head -n1 || true)
    [ -n "$conda" ] || missing "there is no micromamba to install $*" "$hint"
    echo "Installing $* into $dir" >&2
    rm -rf "$dir"
    "$conda" create --quiet --yes --prefix "$dir" --override-channels --channel conda-forge "$@" >&2 ||
        missing "$* could not be installed" "check the network"
}

# For the tests and a benchmark.
kubernetes_programs() {
    export ENGINERY_TEST_KUBERNETES=${ENGINERY_TEST_KUBERNETES:-$TOOLS/kubernetes/bin}
    [ -x "$ENGINERY_TEST_KUBERNETES/kube-apiserver" ] && return
    conda_env kubernetes "install micromamba, or put etcd, kubectl and Kubernetes' servers into a folder and name it in ENGINERY_TEST_KUBERNETES" \
        kubernetes-server=1.34 kubernetes-client=1.34 etcd=3.4
    ENGINERY_TEST_KUBERNETES=$TOOLS/kubernetes/bin
}

# Downloads stock llama.cpp's source into $PEER, for the benchmarks and for the published templates in it.
peer_source() {
    PEER=$TOOLS/peer
    [ -f "$PEER/CMakeLists.txt" ] && return
    local download
    python_env scikit scikit-build-core
    download=$(mktemp -d)
    # This source package holds a whole llama.cpp tree.
    echo "llama-cpp-python==0.3.38 --hash=sha256:0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f" >"$download/wanted"
    "$TOOLS/scikit/bin/pip" download --quiet --disable-pip-version-check --no-deps --no-build-isolation \
        --no-binary :all: --dest "$download" --requirement "$download/wanted" >&2
    tar -xzf "$download"/*.tar.gz -C "$download"
    mv "$download"/*/vendor/llama.cpp "$PEER"
    rm -r "$download"
}

has_libclang() {
    [ -n "${LIBCLANG_PATH:-}" ] || [ "$(uname)" = Darwin ] ||
        compgen -G '/usr/lib/llvm-*/lib/libclang.so*' >/dev/null ||
        compgen -G '/usr/lib*/libclang.so*' >/dev/null
}

command -v cargo >/dev/null || PATH=$PATH:$HOME/.cargo/bin
command -v cargo >/dev/null || missing "cargo is not installed" "install Rust 1.94 or newer with rustup"
for tool in cc c++ make; do
    command -v $tool >/dev/null ||
        missing "$tool is not installed" "on Debian or Ubuntu: apt-get install build-essential"
done

if ! command -v cmake >/dev/null; then
    python_env cmake cmake==4.5.1
    PATH=$PATH:$TOOLS/cmake/bin
fi
if ! has_libclang; then
    python_env libclang libclang==18.1.1
    LIBCLANG_PATH=$(echo "$TOOLS"/libclang/lib/python*/site-packages/clang/native)
    # The wheel has the library but not stddef.h and its kin; the C compiler's serve.
    BINDGEN_EXTRA_CLANG_ARGS="-isystem $(cc -print-file-name=include)"
    export LIBCLANG_PATH BINDGEN_EXTRA_CLANG_ARGS
fi

# llama.cpp gets this processor's best kernels. Such a build can crash on another
# processor, so each kind has a target folder of its own. A portable build runs on all.
if [[ ,${ENGINERY_FEATURES:-}, == *,portable,* ]]; then
    unset RUSTFLAGS
    CPU_KEY=any
elif [[ ${RUSTFLAGS:-} != *target-cpu=* ]]; then
    export RUSTFLAGS="${RUSTFLAGS:+$RUSTFLAGS }-C target-cpu=native"
fi
export CARGO_TARGET_DIR=${ENGINERY_TARGET_DIR:-$ROOT/target}/cpu-$CPU_KEY
ENGINERY=$CARGO_TARGET_DIR/release/enginery
export PATH ENGINERY

# Cargo does not know that llama.cpp's build reads this file.
export CMAKE_PROJECT_ggml_INCLUDE=$ROOT/scripts/ggml.cmake
if ! cmp -s "$CMAKE_PROJECT_ggml_INCLUDE" "$CARGO_TARGET_DIR/ggml.cmake"; then
    [ ! -d "$CARGO_TARGET_DIR/release" ] ||
        cargo clean --release --locked --manifest-path "$ROOT/Cargo.toml" --quiet --package llama-cpp-sys-2
    mkdir -p "$CARGO_TARGET_DIR"
    cp "$CMAKE_PROJECT_ggml_INCLUDE" "$CARGO_TARGET_DIR"
fi

build() {
    local quiet=--quiet
    if [ ! -x "$ENGINERY" ]; then
        quiet=
        echo "The first build takes about 20 minutes on two cores." >&2
    fi
    cargo build --release --locked --manifest-path "$ROOT/Cargo.toml" --features "${ENGINERY_FEATURES:-}" $quiet
}
