# Only the header: its CMake target would add TLS, which a server on this machine has no use for.
find_path(KVTRIE_HTTPLIB_DIR httplib.h REQUIRED)
find_program(KVTRIE_LLAMA_SERVER llama-server)

sources_below(sources)
add_library(kvtrie_serve ${sources})
target_include_directories(kvtrie_serve SYSTEM PRIVATE ${KVTRIE_HTTPLIB_DIR})
target_compile_definitions(kvtrie_serve PRIVATE KVTRIE_LLAMA_SERVER="${KVTRIE_LLAMA_SERVER}")
target_link_libraries(kvtrie_serve PUBLIC kvtrie_repository nlohmann_json::nlohmann_json)
target_compile_options(kvtrie_serve PRIVATE -O1)
precompile_common_headers(kvtrie_serve <nlohmann/json.hpp> ${PROJECT_SOURCE_DIR}/tools/library/repository.h)
