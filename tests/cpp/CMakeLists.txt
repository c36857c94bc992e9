find_package(GTest REQUIRED)
include_directories(.)

file(GLOB test_sources CONFIGURE_DEPENDS cpu/*.cpp cuda/*.cpp numerics/*.cpp ops/*.cpp support/*.cpp)
add_executable(narrowmm_tests ${test_sources})
narrowmm_internal(narrowmm_tests)
target_compile_options(narrowmm_tests PRIVATE -O0)
target_link_libraries(narrowmm_tests PRIVATE
  narrowmm GTest::gmock GTest::gtest_main OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
add_test(NAME narrowmm_tests COMMAND narrowmm_tests)

add_executable(compile_kernels EXCLUDE_FROM_ALL tools/compile_kernels.cpp)
narrowmm_internal(compile_kernels)
target_compile_options(compile_kernels PRIVATE -O0)
target_link_libraries(compile_kernels PRIVATE narrowmm Threads::Threads)
set_target_properties(compile_kernels PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

add_subdirectory(mock)
