add_executable(kvtrie_peak peak_simd.cpp)
target_link_libraries(kvtrie_peak PRIVATE kvtrie_codec hwy::hwy)
target_compile_definitions(kvtrie_peak PRIVATE
  $<TARGET_PROPERTY:kvtrie_codec,COMPILE_DEFINITIONS>)
