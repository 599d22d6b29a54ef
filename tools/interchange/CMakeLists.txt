add_library(kvtrie_gguf gguf_model.cpp gguf_weights.cpp source_cursor.cpp weight_types.cpp)
target_link_libraries(kvtrie_gguf PUBLIC kvtrie_format)
if(KVTRIE_CORE_ONLY)
  return()
endif()

add_library(kvtrie_interchange
  cache_view.cpp
  dequantise.cpp
  fingerprint.cpp
  hdf5_file.cpp
  importer.cpp
  llama_body.cpp
  llama_restore.cpp
  llama_state.cpp
  mlx_cache.cpp
  model_fit.cpp
  model_folder.cpp
  module_path.cpp
  plain_cache.cpp
  safetensors.cpp
  skeleton_file.cpp
  slot_conversion.cpp
  stored_state.cpp
  tensor_cache.cpp
  tensor_export.cpp
  tensor_file.cpp
  text_file.cpp
  token_list.cpp)
target_link_libraries(kvtrie_interchange
  PUBLIC kvtrie_gguf
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
precompile_common_headers(kvtrie_interchange)
# These read JSON, which is slow to compile and never hot.
set_source_files_properties(hdf5_file.cpp model_folder.cpp safetensors.cpp token_list.cpp
  PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)

find_package(HDF5 2 REQUIRED COMPONENTS C)
add_executable(kvtrie-hdf5 hdf5_main.cpp)
target_link_libraries(kvtrie-hdf5 PRIVATE HDF5::HDF5 nlohmann_json::nlohmann_json)
target_compile_options(kvtrie-hdf5 PRIVATE -O1)
set_target_properties(kvtrie-hdf5 PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
add_dependencies(kvtrie_interchange kvtrie-hdf5)
