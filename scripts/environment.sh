# Sourced by the other scripts, from the checkout's root.

python=${PYTHON:-$PWD/.venv/bin/python}
jobs=${JOBS:-$(nproc)}

# Without cached bytecode, every process would spend seconds on compiling PyTorch's modules.
unset PYTHONDONTWRITEBYTECODE

# Lets C++ programs find NVRTC and cuBLAS in NVIDIA's Python packages.
NARROWMM_CUDA_LIBRARY_DIR=${NARROWMM_CUDA_LIBRARY_DIR:-$(
  "$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
)/nvidia/cu13/lib}
export NARROWMM_CUDA_LIBRARY_DIR

has_gpu() {
  "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
}

if command -v ccache >/dev/null; then
  # Relative paths let checkouts and build folders share their objects.
  export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1 CMAKE_CXX_COMPILER_LAUNCHER=ccache
  export CCACHE_SLOPPINESS=locale # Python sets one for the compilers that pip starts
fi
