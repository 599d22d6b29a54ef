add_library(kvtrie_fmt fmt_library.cpp)
target_include_directories(kvtrie_fmt SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)

add_library(kvtrie_codec
  block_decoder.cpp
  block_encoder.cpp
  entropy/frequency_table.cpp
  entropy/packed_bytes.cpp
  entropy/paired_plane.cpp
  entropy/side_streams.cpp
  kernels/forward_scalar.cpp
  kernels/forward_simd.cpp
  kernels/loops_scalar.cpp
  kernels/loops_simd.cpp
  kernels/matrix_scalar.cpp
  kernels/matrix_simd.cpp
  kernels/predictor_scalar.cpp
  kernels/predictor_simd.cpp
  kernels/range_coder_scalar.cpp
  kernels/range_coder_simd.cpp
  kernels/strip_scalar.cpp
  kernels/strip_simd.cpp
  kernels/targets_simd.cpp
  kernels/transform_scalar.cpp
  kernels/transform_simd.cpp
  lossy/basis.cpp
  lossy/code_stream.cpp
  lossy/lossy_coder.cpp
  lossy/natural_rows.cpp
  lossy/quantised_rows.cpp
  lossy/quantiser.cpp
  lossy/reference_choice.cpp
  lossy/spread_model.cpp
  lossy/symbol_tables.cpp
  lossy/transform.cpp
  model/attention.cpp
  model/forward_pass.cpp
  model/model_forecaster.cpp
  model/portable_model.cpp
  model/team.cpp
  model/token_coder.cpp
  predict/float_rows.cpp
  predict/forecaster.cpp
  predict/level_fitter.cpp
  predict/near_copy.cpp
  predict/near_copy_fitter.cpp
  predict/plane_fitter.cpp
  predict/plane_model.cpp
  predict/plane_values.cpp
  predict/reference_rows.cpp
  profile/layer_history.cpp
  profile/predictor.cpp
  profile/profiled_decoder.cpp
  profile/profiled_encoder.cpp
  profile/reference_search.cpp
  profile/stored_parts.cpp
  profile/strip_frame.cpp
  profile/surprise_model.cpp
  train/basis_trainer.cpp
  train/components.cpp
  train/frame_choice.cpp
  train/row_levels.cpp
  train/section_trainer.cpp
  train/sensitivity.cpp)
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
add_library(kvtrie_regression SHARED train/linear_algebra.cpp train/panel_fit.cpp train/regression.cpp)
target_include_directories(kvtrie_regression PRIVATE ${PROJECT_SOURCE_DIR})
# Without HAVE_CBLAS, xtensor-blas silently multiplies with loops of its own.
target_compile_definitions(kvtrie_regression PRIVATE HAVE_CBLAS=1)
target_link_libraries(kvtrie_regression PRIVATE xtensor xtensor-blas LAPACK::LAPACK kvtrie_fmt)
