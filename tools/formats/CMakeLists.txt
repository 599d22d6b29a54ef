set(gguf_sources gguf/gguf_model.cpp gguf/gguf_weights.cpp gguf/weight_types.cpp parsing/source_cursor.cpp)
add_library(kvtrie_gguf ${gguf_sources})
target_link_libraries(kvtrie_gguf PUBLIC kvtrie_format)
if(KVTRIE_CORE_ONLY)
  return()
endif()

sources_below(sources "hdf5_main")
list(REMOVE_ITEM sources ${gguf_sources})
add_library(kvtrie_formats ${sources})
target_link_libraries(kvtrie_formats
  PUBLIC kvtrie_gguf
  PRIVATE nlohmann_json::nlohmann_json)
precompile_common_headers(kvtrie_formats)
# These read JSON, which is slow to compile and never hot.
set_source_files_properties(tensors/hdf5_file.cpp gguf/model_folder.cpp tensors/safetensors.cpp text/token_list.cpp
  text/chat_detection.cpp text/chat_file.cpp gguf/model_vocabulary.cpp
  PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(tensors/hdf5_file.cpp PROPERTIES
  COMPILE_DEFINITIONS KVTRIE_HDF5_HELPER="kvtrie-hdf5${CMAKE_EXECUTABLE_SUFFIX}")

if(NOT KVTRIE_HDF5)
  return()
endif()
add_executable(kvtrie-hdf5 tensors/hdf5_main.cpp
  ${PROJECT_SOURCE_DIR}/format/os/$<IF:$<PLATFORM_ID:Windows>,windows,posix>/own_limits.cpp)
use_utf8(kvtrie-hdf5)
target_include_directories(kvtrie-hdf5 PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(kvtrie-hdf5 PRIVATE HDF5::HDF5 nlohmann_json::nlohmann_json)
target_compile_options(kvtrie-hdf5 PRIVATE -O1)
set_target_properties(kvtrie-hdf5 PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
add_dependencies(kvtrie_formats kvtrie-hdf5)
