add_executable(kvtrie_determinism determinism.cpp ../support/bases.cpp ../support/echoes.cpp
  ../support/models.cpp)
target_link_libraries(kvtrie_determinism PRIVATE kvtrie_codec)
precompile_common_headers(kvtrie_determinism)
add_test(NAME determinism COMMAND kvtrie_determinism)

add_executable(kvtrie_decode decode.cpp)
target_link_libraries(kvtrie_decode PRIVATE kvtrie_gguf)
