find_package(Boost REQUIRED CONFIG COMPONENTS program_options)

add_library(kvtrie_cli
  cli.cpp
  cmd_capture.cpp
  cmd_compact.cpp
  cmd_copy.cpp
  cmd_inspect.cpp
  cmd_label.cpp
  cmd_list.cpp
  cmd_pack.cpp
  cmd_remove.cpp
  cmd_repair.cpp
  cmd_resume.cpp
  cmd_serve.cpp
  cmd_train.cpp
  cmd_unpack.cpp
  cmd_verify.cpp
  coding_flags.cpp
  completion.cpp
  context.cpp
  conversions.cpp
  engine_run.cpp
  html_page.cpp
  json.cpp
  layer_costs.cpp
  measured_commit.cpp
  measuring.cpp
  model_flags.cpp
  names.cpp
  nearest.cpp
  new_archive.cpp
  options.cpp
  pack_inputs.cpp
  pack_report.cpp
  progress.cpp
  served_model.cpp
  text.cpp
  training_text.cpp
  trie_drawing.cpp
  unpack_flags.cpp)
target_compile_definitions(kvtrie_cli PRIVATE KVTRIE_VERSION="${PROJECT_VERSION}")
target_link_libraries(kvtrie_cli
  PUBLIC kvtrie_engine kvtrie_serve nlohmann_json::nlohmann_json
  PRIVATE Boost::program_options)
# Commands spend their time in the libraries, and these files take the longest to compile.
target_compile_options(kvtrie_cli PRIVATE -O1)
target_precompile_headers(kvtrie_cli PRIVATE <fmt/format.h> <nlohmann/json.hpp> <filesystem> <chrono> <mutex>)

add_executable(kvtrie main.cpp)
target_link_libraries(kvtrie PRIVATE kvtrie_cli)
