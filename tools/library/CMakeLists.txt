sources_below(sources)
add_library(kvtrie_repository ${sources})
target_link_libraries(kvtrie_repository PUBLIC kvtrie_formats)
precompile_common_headers(kvtrie_repository)
