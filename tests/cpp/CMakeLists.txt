find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(narrowmm_tests ${test_sources})
narrowmm_internal(narrowmm_tests)
target_compile_options(narrowmm_tests PRIVATE -O0)
target_link_libraries(narrowmm_tests PRIVATE
  narrowmm GTest::gmock GTest::gtest_main OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_options(narrowmm_tests PRIVATE LINKER:--allow-shlib-undefined)
add_test(NAME narrowmm_tests COMMAND narrowmm_tests)

add_subdirectory(mock)
