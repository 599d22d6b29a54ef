# Fetches the source of a library that the system lacks. Only its files are used, never its own
# build, so that it compiles for any target with this project's flags. To use a copy that you have,
# set FETCHCONTENT_SOURCE_DIR_<NAME> to its folder.
include(FetchContent)

# Finds a package as find_package does, unless everything is to be bundled.
macro(find_system_package)
  if(NOT KVTRIE_BUNDLE)
    find_package(${ARGN} QUIET)
  endif()
endmacro()

# Sets `source` to the library's folder, and installs its licence with the program. The remaining
# arguments are those of FetchContent_Declare.
function(fetch name url)
  if(url MATCHES "\\.git$")
    set(origin GIT_REPOSITORY ${url} GIT_SHALLOW ON)
  else()
    set(origin URL ${url} DOWNLOAD_EXTRACT_TIMESTAMP ON)
  endif()
  message(STATUS "Building ${name} from its source")
  FetchContent_Declare(${name} ${origin} ${ARGN} SOURCE_SUBDIR no-build-of-its-own)
  FetchContent_MakeAvailable(${name})
  set(source ${${name}_SOURCE_DIR})
  set(source ${source} PARENT_SCOPE)

  # A conda package keeps them in info/licenses.
  file(GLOB notices LIST_DIRECTORIES false ${source}/LICENSE* ${source}/COPYING* ${source}/info/licenses/*)
  if(NOT notices)
    message(FATAL_ERROR "${source} has no licence, so it is not the source of ${name}")
  endif()
  if(NOT name STREQUAL "catch2")
    set(origin_file ${PROJECT_BINARY_DIR}/notices/${name}/SOURCE)
    file(WRITE ${origin_file} "The source of ${name} is at ${url}\n")
    install(FILES ${notices} ${origin_file} DESTINATION ${KVTRIE_INSTALL_ROOT}share/doc/kvtrie/notices/${name})
  endif()
endfunction()

# Makes `target` a library of headers, which lie in those of the given folders that exist.
function(add_headers target)
  add_library(${target} INTERFACE IMPORTED GLOBAL)
  foreach(folder IN LISTS ARGN)
    if(IS_DIRECTORY ${folder})
      target_include_directories(${target} INTERFACE ${folder})
    endif()
  endforeach()
endfunction()

# Compiles the files that match the patterns into a static library, known as `target`.
function(add_bundled target headers)
  string(MAKE_C_IDENTIFIER bundled_${target} name)
  file(GLOB sources ${ARGN})
  add_library(${name} STATIC EXCLUDE_FROM_ALL ${sources})
  add_library(${target} ALIAS ${name})
  target_include_directories(${name} SYSTEM PUBLIC ${headers})
  target_compile_options(${name} PRIVATE -w)
  set(bundled ${name} PARENT_SCOPE)
endfunction()
