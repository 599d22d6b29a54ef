add_executable(kvtrie_peak peak_simd.cpp)
target_link_libraries(kvtrie_peak PRIVATE kvtrie_codec hwy::hwy)
target_compile_definitions(kvtrie_peak PRIVATE
  $<TARGET_PROPERTY:kvtrie_codec,COMPILE_DEFINITIONS>)

foreach(tool judge pass)
  add_executable(kvtrie_${tool} ${tool}.cpp)
  target_link_libraries(kvtrie_${tool} PRIVATE kvtrie_engine nlohmann_json::nlohmann_json)
  target_compile_options(kvtrie_${tool} PRIVATE -O1)
endforeach()
