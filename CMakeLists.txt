cmake_minimum_required(VERSION 3.25)
project(kvtrie VERSION 0.1.0 LANGUAGES C CXX)

option(KVTRIE_WITH_LLAMA "Build the engine behind capture and resume" ON)
set(KVTRIE_LLAMA_DIR "" CACHE PATH "Where your own llama.cpp is installed, to link it instead")
option(KVTRIE_BUILD_TESTS "Build the tests" ON)
set(KVTRIE_SANITIZE "" CACHE STRING "address, thread, or fuzz (with Clang; it ignores checksums)")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# A fused multiply-add rounds differently, and predictions must be equal on every CPU. Nothing
# reads the floating-point exception flags, and saying so lets comparisons be vectorised.
add_compile_options(-ffp-contract=off -fno-trapping-math -Wall -Wextra -Wshadow
                    -Wno-missing-field-initializers)

if(KVTRIE_SANITIZE STREQUAL "thread")
  set(sanitizers -fsanitize=thread)
elseif(KVTRIE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()
add_compile_options(${sanitizers})
add_link_options(${sanitizers})
if(KVTRIE_SANITIZE STREQUAL "fuzz")
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_compile_definitions(FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
endif()

find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
find_package(zstd REQUIRED)
find_package(Threads REQUIRED)

add_subdirectory(codec)
add_subdirectory(format)
add_subdirectory(tools)
if(KVTRIE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
