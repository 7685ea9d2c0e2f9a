#!/usr/bin/env bash
# Build a manylinux_2_28 wheel with the CUDA kernels into dist/. Needs micromamba, and no compiler, nvcc or GPU.
# Python 3.12 gives a wheel for 3.12 and every later version. Usage: tools/wheel.sh [PYTHON_VERSION]
set -euo pipefail
cd "$(dirname "$0")/.."
python=${1:-3.12}
work=$PWD/build/wheel-$python
tools=$work/tools

if [ ! -d "$tools" ]; then
  micromamba create -y -q -p "$tools" -c conda-forge "python=$python" pip gxx_linux-64=13 sysroot_linux-64=2.28
fi
"$tools/bin/python" -m pip install -q auditwheel patchelf wheel 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*'
cuda=$tools/lib/python$python/site-packages/nvidia/cu13

export PATH="$tools/bin:$PATH" LIBRARY_PATH=$cuda/lib
export CXX=x86_64-conda-linux-gnu-g++ CUDAHOSTCXX=x86_64-conda-linux-gnu-g++ CUDACXX=$cuda/bin/nvcc
export CUDAARCHS='75-virtual;80-real;90-real;100-real;120-real'
# The C++ library goes inside the module and stays private to it, so it need not match the system's or torch's.
export LDFLAGS='-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL'

rm -rf "$work/raw" "$work/unpacked"
python -m pip wheel --no-deps --wheel-dir "$work/raw" . -Cwheel.py-api=cp312 -Ccmake.define.FASTDG_REQUIRE=ON
# This compiler writes its own folder into what it links.
wheel unpack --dest "$work/unpacked" "$work"/raw/*.whl
patchelf --remove-rpath "$work"/unpacked/*/fastdg/_C*.so
wheel pack --dest-dir "$work/raw" "$work"/unpacked/*
# torch has loaded its own libgomp by the time that fastdg._C is imported. A second copy would be a second thread pool.
auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --exclude libgomp.so.1 --wheel-dir dist "$work"/raw/*.whl
