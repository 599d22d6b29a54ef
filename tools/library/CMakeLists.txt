sources_below(sources)
add_library(kvtrie_repository ${sources})
target_link_libraries(kvtrie_repository PUBLIC kvtrie_formats)
precompile_common_headers(kvtrie_repository ${PROJECT_SOURCE_DIR}/tools/library/repository.h)
# Policy spends its time in the layers below.
target_compile_options(kvtrie_repository PRIVATE -O1)
