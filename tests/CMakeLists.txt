add_library(kvtrie_test_support
  fuzz/chunk_target.cpp
  fuzz/targets.cpp
  fuzz/text_target.cpp
  support/bases.cpp
  support/echoes.cpp
  support/memory_files.cpp
  support/models.cpp
  support/slots.cpp
  support/states.cpp
  support/test_archive.cpp)
target_link_libraries(kvtrie_test_support PUBLIC kvtrie_repository)
target_compile_options(kvtrie_test_support PUBLIC -O1)
precompile_common_headers(kvtrie_test_support)

# Other builds compile it too, so that it stays in step and is linted.
add_library(kvtrie_fuzz_entry OBJECT fuzz/fuzzer.cpp)
target_link_libraries(kvtrie_fuzz_entry PUBLIC kvtrie_test_support)
if(KVTRIE_SANITIZE STREQUAL "fuzz")
  add_executable(kvtrie_fuzz)
  target_link_libraries(kvtrie_fuzz PRIVATE kvtrie_fuzz_entry -fsanitize=fuzzer)
endif()

add_executable(kvtrie_bombs stress/bombs.cpp)
target_link_libraries(kvtrie_bombs PRIVATE kvtrie_format)

add_executable(kvtrie_api_driver front_ends/driver.cpp)
target_link_libraries(kvtrie_api_driver PRIVATE kvtrie::kvtrie)
target_compile_options(kvtrie_api_driver PRIVATE -O0)

add_subdirectory(conformance)
add_subdirectory(release)

sources_below(sources)
list(FILTER sources INCLUDE REGEX "_test\\.cpp$")
add_executable(kvtrie_tests ${sources} serve/fake_server.cpp)
target_compile_definitions(kvtrie_tests PRIVATE KVTRIE_TEST_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(kvtrie_tests
  PRIVATE kvtrie_cli kvtrie_regression kvtrie_test_support Catch2::Catch2WithMain)
target_precompile_headers(kvtrie_tests PRIVATE support/checks.h <filesystem> <random> <functional> <map>)
add_test(NAME core COMMAND kvtrie_tests)
