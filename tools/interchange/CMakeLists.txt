add_library(kvtrie_interchange
  fingerprint.cpp
  gguf_model.cpp
  gguf_weights.cpp
  importer.cpp
  llama_body.cpp
  llama_restore.cpp
  llama_state.cpp
  slot_conversion.cpp
  source_cursor.cpp
  stored_state.cpp
  text_file.cpp
  weight_types.cpp)
target_link_libraries(kvtrie_interchange PUBLIC kvtrie_format PRIVATE nlohmann_json::nlohmann_json)
