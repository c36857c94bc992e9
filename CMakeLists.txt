cmake_minimum_required(VERSION 3.22)
project(narrowmm VERSION 0.1.0 LANGUAGES CXX)

option(NARROWMM_TORCH "Build the PyTorch ops" OFF)
option(NARROWMM_TESTS "Build the C++ tests" OFF)
option(CMAKE_UNITY_BUILD "Compile each folder as one file" ON)
set(NARROWMM_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")
set(NARROWMM_OUTPUT_DIR "${PROJECT_BINARY_DIR}/lib" CACHE PATH "Where the binaries go")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${NARROWMM_OUTPUT_DIR}")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${NARROWMM_OUTPUT_DIR}")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

include(cmake/dependencies.cmake)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-unknown-pragmas -Wno-psabi
                    -fno-semantic-interposition)

add_library(narrowmm_fmt STATIC src/core/fmt.cpp)
target_include_directories(narrowmm_fmt SYSTEM PRIVATE "${NARROWMM_FMT_INCLUDE}")
set_target_properties(narrowmm_fmt PROPERTIES POSITION_INDEPENDENT_CODE ON)

if(NARROWMM_SANITIZE)
  add_compile_options(-fsanitize=${NARROWMM_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${NARROWMM_SANITIZE})
endif()

# What every target here compiles with; none of it reaches the installed package.
function(narrowmm_internal target)
  # Where unity builds are on, each folder is one translation unit.
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(files ${target} SOURCES)
  foreach(file IN LISTS files)
    get_filename_component(folder "${file}" DIRECTORY)
    get_filename_component(group "${folder}" NAME)
    set_source_files_properties("${file}" PROPERTIES UNITY_GROUP "${group}")
  endforeach()
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_include_directories(${target} SYSTEM PRIVATE
    "${NARROWMM_FMT_INCLUDE}" "${NARROWMM_JSON_INCLUDE}" "${NARROWMM_CUDA_INCLUDE}")
  target_link_libraries(${target} PRIVATE narrowmm_fmt)
endfunction()

# Our copies of fmt and nlohmann/json stay hidden, so that they cannot meet another library's.
function(narrowmm_shared_library target)
  set(exports "${PROJECT_SOURCE_DIR}/cmake/exports.map")
  narrowmm_internal(${target})
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}" LINKER:--as-needed)
  set_target_properties(${target} PROPERTIES LINK_DEPENDS "${exports}" INSTALL_RPATH "$ORIGIN")
endfunction()

file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS src/cuda/kernels/* src/numerics/*.h)
foreach(header activation context matrix routing)
  list(APPEND device_sources "${PROJECT_SOURCE_DIR}/include/narrowmm/${header}.h")
endforeach()
set(embedded "${PROJECT_BINARY_DIR}/embedded_sources.cpp")
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DOUTPUT=${embedded}"
          "-DFILES=${device_sources}" -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${device_sources} cmake/embed.cmake
  COMMENT "Embedding the device sources"
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  src/core/*.cpp src/ops/*.cpp src/cuda/*.cpp src/tuning/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/core/fmt\\.cpp$")
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS src/cpu/*.cpp)
if(NOT NARROWMM_SANITIZE)
  # Without traps the casts have no branches, and so vectorise; results are unchanged.
  set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
endif()
add_library(narrowmm SHARED ${sources} ${cpu_sources} "${embedded}")
add_library(narrowmm::narrowmm ALIAS narrowmm)
narrowmm_shared_library(narrowmm)
target_link_options(narrowmm PRIVATE LINKER:--no-undefined)
target_compile_features(narrowmm PUBLIC cxx_std_20)
target_compile_definitions(narrowmm PRIVATE NARROWMM_VERSION="${PROJECT_VERSION}")
target_include_directories(narrowmm PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" $<INSTALL_INTERFACE:include>)
# PyTorch's libgomp has the system's soname, so a process holds only one of the two.
target_link_libraries(narrowmm PRIVATE OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS src/torch/*.cpp)
if(NARROWMM_TORCH AND torch_sources)
  add_library(narrowmm_torch MODULE ${torch_sources})
  narrowmm_shared_library(narrowmm_torch)
  target_include_directories(narrowmm_torch SYSTEM PRIVATE
    "${NARROWMM_TORCH_DIR}/include" ${Python_INCLUDE_DIRS})
  # Only the stable ABIs, as of PyTorch 2.11 and Python 3.11.
  target_compile_definitions(narrowmm_torch PRIVATE
    TORCH_TARGET_VERSION=0x020b000000000000 Py_LIMITED_API=0x030b0000)
  target_link_libraries(narrowmm_torch PRIVATE
    narrowmm "${NARROWMM_TORCH_DIR}/lib/libtorch_cpu.so" ${CMAKE_DL_LIBS})
  set_target_properties(narrowmm_torch PROPERTIES
    UNITY_BUILD OFF BUILD_WITH_INSTALL_RPATH ON PREFIX "" OUTPUT_NAME extension SUFFIX .abi3.so)
  install(TARGETS narrowmm_torch LIBRARY DESTINATION lib)
endif()

if(NARROWMM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(narrowmmConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS narrowmm EXPORT narrowmm LIBRARY DESTINATION lib)
install(DIRECTORY include/narrowmm DESTINATION include)
install(EXPORT narrowmm NAMESPACE narrowmm:: FILE narrowmmConfig.cmake
        DESTINATION lib/cmake/narrowmm)
install(FILES "${PROJECT_BINARY_DIR}/narrowmmConfigVersion.cmake" DESTINATION lib/cmake/narrowmm)
