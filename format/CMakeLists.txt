add_library(kvtrie_format
  archive.cpp
  archive_writer.cpp
  block_store.cpp
  cache_layout.cpp
  chunk.cpp
  content_hash.cpp
  digest.cpp
  eviction.cpp
  file.cpp
  footprint.cpp
  header.cpp
  index.cpp
  index_node.cpp
  local_file.cpp
  lossy_rows.cpp
  lossy_trainer.cpp
  lossy_trie.cpp
  lossy_writer.cpp
  model_identity.cpp
  model_rows.cpp
  prefix_trie.cpp
  profile.cpp
  profile_file.cpp
  profile_store.cpp
  profile_trainer.cpp
  recoding.cpp
  record.cpp
  rewrite.cpp
  rewrite_plan.cpp
  row_io.cpp
  section_path.cpp
  section_source.cpp
  segment.cpp
  segment_coder.cpp
  segment_writer.cpp
  session.cpp
  session_reader.cpp
  session_writer.cpp
  skeleton.cpp
  token_index.cpp
  token_session.cpp
  verify.cpp
  workers.cpp)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
foreach(variant baseline avx2)
  add_library(kvtrie_xxh3_${variant} OBJECT xxh3.cpp)
  target_include_directories(kvtrie_xxh3_${variant} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(kvtrie_xxh3_${variant} SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
  target_compile_definitions(kvtrie_xxh3_${variant} PRIVATE
    KVTRIE_XXH64=xxh64_${variant} KVTRIE_XXH128=xxh128_${variant} KVTRIE_XXH_ROWS=xxh_rows_${variant})
  target_sources(kvtrie_format PRIVATE $<TARGET_OBJECTS:kvtrie_xxh3_${variant}>)
endforeach()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_compile_options(kvtrie_xxh3_avx2 PRIVATE -mavx2)
endif()
target_link_libraries(kvtrie_format PUBLIC kvtrie_codec)
precompile_common_headers(kvtrie_format)
