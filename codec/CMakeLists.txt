add_library(kvtrie_fmt fmt_library.cpp)
target_include_directories(kvtrie_fmt SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)

sources_below(sources "^(fmt_library|train/(linear_algebra|panel_fit|regression))\\.cpp$")
add_library(kvtrie_codec ${sources})
target_include_directories(kvtrie_codec PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(kvtrie_codec PUBLIC kvtrie_fmt Threads::Threads PRIVATE hwy::hwy zstd::libzstd_shared)

# Targets that would run the same instructions as another, and those of no fixed vector width.
target_compile_definitions(kvtrie_codec PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE|HWY_RVV)")
precompile_common_headers(kvtrie_codec)
# At -O0, GCC cannot compile Highway's targets after a precompiled header.
get_target_property(simd_sources kvtrie_codec SOURCES)
list(FILTER simd_sources INCLUDE REGEX "_simd.cpp$")
set_source_files_properties(${simd_sources} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

if(KVTRIE_CORE_ONLY)
  return()
endif()
set(BLA_VENDOR OpenBLAS)
find_package(LAPACK REQUIRED)
find_package(xtensor REQUIRED)
find_package(xtensor-blas REQUIRED)
add_library(kvtrie_regression SHARED aligned.cpp
  train/linear_algebra.cpp train/panel_fit.cpp train/regression.cpp)
target_include_directories(kvtrie_regression PRIVATE ${PROJECT_SOURCE_DIR})
# Without HAVE_CBLAS, xtensor-blas silently multiplies with loops of its own.
target_compile_definitions(kvtrie_regression PRIVATE HAVE_CBLAS=1)
target_link_libraries(kvtrie_regression PRIVATE xtensor xtensor-blas LAPACK::LAPACK kvtrie_fmt)
