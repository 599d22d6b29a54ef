add_library(kvtrie_fmt fmt_library.cpp)
target_include_directories(kvtrie_fmt SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)

sources_below(sources "^(fmt_library|train/(panel_fit|regression|backends/.*))\\.cpp$")
add_library(kvtrie_codec ${sources})
target_include_directories(kvtrie_codec PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(kvtrie_codec PUBLIC kvtrie_fmt Threads::Threads PRIVATE hwy::hwy kvtrie::zstd)

# Targets that would run the same instructions as another, and those of no fixed vector width.
target_compile_definitions(kvtrie_codec PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE|HWY_RVV)")
precompile_common_headers(kvtrie_codec)
# At -O0, GCC cannot compile Highway's targets after a precompiled header.
get_target_property(simd_sources kvtrie_codec SOURCES)
list(FILTER simd_sources INCLUDE REGEX "_simd.cpp$")
set_source_files_properties(${simd_sources} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

# tools/release/targets.py sets this. Unless it is told, Zig lowers -O3 and keeps a frame pointer.
if(KVTRIE_ZIG AND NOT APPLE)
  target_compile_options(kvtrie_codec PRIVATE -fomit-frame-pointer "SHELL:-Xclang -O3")
  add_library(kvtrie_compare_bytes ${PROJECT_SOURCE_DIR}/tools/release/compare_bytes.c)
  target_compile_options(kvtrie_compare_bytes PRIVATE -fno-builtin)
  target_link_libraries(kvtrie_codec PRIVATE kvtrie_compare_bytes)
endif()

if(KVTRIE_CORE_ONLY)
  return()
endif()
set(sources train/panel_fit.cpp train/regression.cpp)
if(KVTRIE_OPENBLAS)
  add_library(kvtrie_regression SHARED aligned.cpp ${sources} train/backends/openblas.cpp)
  # Without HAVE_CBLAS, xtensor-blas silently multiplies with loops of its own.
  target_compile_definitions(kvtrie_regression PRIVATE HAVE_CBLAS=1)
  target_link_libraries(kvtrie_regression PRIVATE xtensor-blas LAPACK::LAPACK)
else()
  # Eigen chooses its instructions as it is compiled, so on x86-64 it is compiled twice. The variant
  # for AVX2 goes last: of an inline function that both have, the linker keeps the first.
  add_library(kvtrie_regression STATIC ${sources} train/backends/eigen.cpp)
  set(variants baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND variants avx2)
  endif()
  foreach(variant IN LISTS variants)
    add_library(kvtrie_eigen_${variant} OBJECT train/backends/eigen_routines.cpp)
    target_include_directories(kvtrie_eigen_${variant} PRIVATE ${PROJECT_SOURCE_DIR})
    target_compile_definitions(kvtrie_eigen_${variant} PRIVATE
      KVTRIE_ROUTINES=${variant}_routines Eigen=eigen_${variant})
    target_link_libraries(kvtrie_eigen_${variant} PRIVATE kvtrie::eigen)
    target_sources(kvtrie_regression PRIVATE $<TARGET_OBJECTS:kvtrie_eigen_${variant}>)
  endforeach()
  if(TARGET kvtrie_eigen_avx2)
    target_compile_options(kvtrie_eigen_avx2 PRIVATE -mavx2 -mfma)
  endif()
  target_link_libraries(kvtrie_regression PRIVATE kvtrie_codec)
endif()
target_include_directories(kvtrie_regression PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(kvtrie_regression PRIVATE xtensor kvtrie_fmt)
