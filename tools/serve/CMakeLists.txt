# Only the header: its CMake target would add TLS, which a server on this machine has no use for.
find_path(KVTRIE_HTTPLIB_DIR httplib.h REQUIRED)
find_program(KVTRIE_LLAMA_SERVER llama-server)

add_library(kvtrie_serve
  chat_forms.cpp
  counters.cpp
  http.cpp
  llama_client.cpp
  proxy.cpp
  reply_counts.cpp
  row_check.cpp
  server_traits.cpp
  session_store.cpp
  slot.cpp
  slot_file.cpp
  slot_keeper.cpp
  slot_mover.cpp
  slot_request.cpp
  supervisor.cpp
  turns.cpp)
target_include_directories(kvtrie_serve SYSTEM PRIVATE ${KVTRIE_HTTPLIB_DIR})
target_compile_definitions(kvtrie_serve PRIVATE KVTRIE_LLAMA_SERVER="${KVTRIE_LLAMA_SERVER}")
target_link_libraries(kvtrie_serve PUBLIC kvtrie_interchange nlohmann_json::nlohmann_json)
target_compile_options(kvtrie_serve PRIVATE -O1)
