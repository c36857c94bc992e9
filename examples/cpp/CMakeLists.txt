# cmake -S examples/cpp -B build-examples -DCMAKE_PREFIX_PATH=<where narrowmm is installed>
# cmake --build build-examples && ctest --test-dir build-examples --verbose
cmake_minimum_required(VERSION 3.22)
project(narrowmm_examples LANGUAGES CXX)

find_package(narrowmm 0.1 REQUIRED)
enable_testing()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  get_filename_component(name "${source}" NAME_WE)
  add_executable(${name} "${source}")
  target_link_libraries(${name} PRIVATE narrowmm::narrowmm ${CMAKE_DL_LIBS})
  add_test(NAME ${name} COMMAND ${name})
endforeach()
