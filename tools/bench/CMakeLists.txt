add_executable(kvtrie_repeat repeat.cpp)
target_link_libraries(kvtrie_repeat PRIVATE kvtrie_format)
if(KVTRIE_CORE_ONLY)
  return()
endif()

add_library(kvtrie_instruction_counter MODULE instruction_counter.cpp)
add_executable(kvtrie_loops loops.cpp peaks_simd.cpp)
target_link_libraries(kvtrie_loops PRIVATE kvtrie_formats hwy::hwy nlohmann_json::nlohmann_json)
target_compile_definitions(kvtrie_loops PRIVATE
  $<TARGET_PROPERTY:kvtrie_codec,COMPILE_DEFINITIONS>)
set_source_files_properties(loops.cpp PROPERTIES COMPILE_OPTIONS -O1)

foreach(tool judge memory pass)
  add_executable(kvtrie_${tool} ${tool}.cpp)
  target_link_libraries(kvtrie_${tool} PRIVATE kvtrie_engine nlohmann_json::nlohmann_json)
  target_compile_options(kvtrie_${tool} PRIVATE -O1)
endforeach()

# All that `./run bench` runs.
add_custom_target(kvtrie_bench)
add_dependencies(kvtrie_bench kvtrie kvtrie_loops kvtrie_judge kvtrie_memory kvtrie_pass
  kvtrie_instruction_counter)
if(KVTRIE_BUILD_TESTS)
  add_dependencies(kvtrie_bench kvtrie_bombs)
endif()
if(TARGET kvtrie_python)
  add_dependencies(kvtrie_bench kvtrie_python)
endif()
