# Only the header: its CMake target would add TLS, which a server on this machine has no use for.
find_path(KVTRIE_HTTPLIB_DIR httplib.h REQUIRED)

sources_below(sources)
add_library(kvtrie_http ${sources})
target_include_directories(kvtrie_http SYSTEM PRIVATE ${KVTRIE_HTTPLIB_DIR})
target_link_libraries(kvtrie_http PUBLIC kvtrie_format)
target_compile_options(kvtrie_http PRIVATE -O1)
