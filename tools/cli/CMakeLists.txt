sources_below(sources "^main\\.cpp$")
add_library(kvtrie_cli ${sources})
set_source_files_properties(cli.cpp PROPERTIES COMPILE_DEFINITIONS KVTRIE_VERSION="${PROJECT_VERSION}")
target_link_libraries(kvtrie_cli
  PUBLIC kvtrie_engine kvtrie_serve nlohmann_json::nlohmann_json
  PRIVATE Boost::program_options)
# Commands spend their time in the libraries, and these files take the longest to compile.
target_compile_options(kvtrie_cli PRIVATE -O1)
precompile_common_headers(kvtrie_cli <nlohmann/json.hpp> ${PROJECT_SOURCE_DIR}/tools/library/repository.h)

add_executable(kvtrie main.cpp)
target_link_libraries(kvtrie PRIVATE kvtrie_cli)
use_utf8(kvtrie)
