# Every dependency but OpenMP is only headers at build time. They come from Python packages when
# the PyTorch ops are built, and otherwise from the system.

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

# Sets `variable` to the folder of an installed Python package, without importing it.
function(narrowmm_python_package variable name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(list(u.find_spec('${name}').submodule_search_locations)[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

function(narrowmm_find_header variable header remedy)
  find_path(${variable} ${header} HINTS ${ARGN} NO_CACHE)
  if(NOT ${variable})
    message(FATAL_ERROR "${header} was not found: ${remedy}, or set ${variable} to its folder.")
  endif()
  set(${variable} "${${variable}}" PARENT_SCOPE)
endfunction()

if(NARROWMM_TORCH)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  narrowmm_python_package(NARROWMM_TORCH_DIR torch)
  narrowmm_python_package(json_package nlohmann_json)
  narrowmm_python_package(nvidia_package nvidia)
  if(NOT NARROWMM_TORCH_DIR)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no PyTorch: pip install 'torch>=2.11'.")
  endif()
endif()

narrowmm_find_header(NARROWMM_FMT_INCLUDE fmt/format.h "install libfmt-dev"
  "${NARROWMM_TORCH_DIR}/include")
narrowmm_find_header(NARROWMM_JSON_INCLUDE nlohmann/json.hpp "install nlohmann-json3-dev"
  "${json_package}/include")
# cuBLAS's headers need this one, which PyTorch's own NVIDIA packages lack.
narrowmm_find_header(NARROWMM_CUDA_INCLUDE crt/host_defines.h "install the CUDA 13 toolkit"
  "${nvidia_package}/cu13/include" "${CUDAToolkit_ROOT}/include" "$ENV{CUDA_HOME}/include"
  /usr/local/cuda/include)
