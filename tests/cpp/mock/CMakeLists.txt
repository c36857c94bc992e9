# Tests of the CUDA runtime that need no GPU. Their program links a mock driver and a mock compiler
# under the real ones' sonames, so the library finds them already loaded.

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
add_compile_options(-O0)

add_library(mock_driver SHARED driver.cpp)
set_target_properties(mock_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
add_library(mock_nvrtc SHARED nvrtc.cpp)
set_target_properties(mock_nvrtc PROPERTIES OUTPUT_NAME nvrtc SOVERSION 13)

file(GLOB mock_tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(narrowmm_mock_tests ${mock_tests})
foreach(target mock_driver mock_nvrtc narrowmm_mock_tests)
  narrowmm_internal(${target})
endforeach()
target_link_options(narrowmm_mock_tests PRIVATE LINKER:--no-as-needed)
target_link_libraries(narrowmm_mock_tests PRIVATE narrowmm mock_driver mock_nvrtc GTest::gmock)
add_test(NAME narrowmm_mock_tests COMMAND narrowmm_mock_tests)
