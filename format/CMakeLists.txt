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
  model_identity.cpp
  prefix_trie.cpp
  record.cpp
  rewrite.cpp
  row_io.cpp
  segment.cpp
  session.cpp
  session_reader.cpp
  session_writer.cpp
  skeleton.cpp
  token_index.cpp
  verify.cpp
  workers.cpp)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
target_include_directories(kvtrie_format SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(kvtrie_format PUBLIC kvtrie_codec Threads::Threads)
