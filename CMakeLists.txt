cmake_minimum_required(VERSION 3.25)
project(kvtrie VERSION 1.1.0 LANGUAGES C CXX)

option(KVTRIE_WITH_LLAMA "Link llama.cpp, if it is found, so that no llama-server is needed" ON)
set(KVTRIE_LLAMA_DIR "" CACHE PATH "Where your own llama.cpp is installed, to link it instead")
option(KVTRIE_PYTHON "Build the Python module, if Python and nanobind are found" ${UNIX})
option(KVTRIE_HDF5 "Read and write HDF5 files" ON)
option(KVTRIE_BUNDLE "Use none of the system's libraries, as a package of `./run release` does" OFF)
option(KVTRIE_BUILD_TESTS "Build the tests" ON)
option(KVTRIE_CORE_ONLY "Build only what decodes the frozen vectors, for `./run matrix`" OFF)
set(KVTRIE_SANITIZE "" CACHE STRING "address, thread, or fuzz (with Clang; it ignores checksums)")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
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

if(WIN32)
  # GCC does not align the stack for AVX there (its bug 54412), and MSVC has no 128-bit integers.
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR MSVC)
    message(FATAL_ERROR "On Windows, build with llvm-mingw's Clang, or with tools/release/release.py")
  endif()
  # Windows 10 is the first that can replace a file which others have open.
  add_compile_definitions(_WIN32_WINNT=0x0a00 NOMINMAX WIN32_LEAN_AND_MEAN)
  enable_language(RC)
endif()

# A wheel holds the same tree as an installation does, inside the Python package.
if(SKBUILD)
  set(KVTRIE_INSTALL_ROOT kvtrie/)
endif()
include(tools/cmake/dependencies.cmake)

# Nearly every file includes these, and they take most of a small one's time. Any further arguments
# are headers that most of the target's files include.
function(precompile_common_headers target)
  target_precompile_headers(${target} PRIVATE <fmt/format.h> <algorithm> <array> <filesystem>
    <functional> <map> <memory> <mutex> <optional> <span> <unordered_map> <vector> ${ARGN})
endfunction()

# On Windows, a program's manifest makes its arguments and paths UTF-8.
function(use_utf8 program)
  if(WIN32)
    target_sources(${program} PRIVATE ${PROJECT_SOURCE_DIR}/format/os/windows/kvtrie.rc)
  endif()
endfunction()

# The .cpp files in this folder and below, less those that match the pattern which may follow. So a
# new codec or format needs no line in a CMakeLists.txt.
function(sources_below result)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  if(ARGN)
    list(FILTER found EXCLUDE REGEX "${ARGN}")
  endif()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

add_subdirectory(codec)
add_subdirectory(format)
if(KVTRIE_CORE_ONLY)
  add_subdirectory(tools/formats)
  add_subdirectory(tools/bench)
  add_subdirectory(tests/conformance)
  return()
endif()
add_subdirectory(tools)
if(KVTRIE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(samples/cpp)
endif()
include(tools/cmake/install.cmake)
