find_program(KVTRIE_LLAMA_SERVER llama-server)

sources_below(sources "^linked/")
add_library(kvtrie_engine ${sources})
target_link_libraries(kvtrie_engine PUBLIC kvtrie_repository kvtrie_http nlohmann_json::nlohmann_json)
target_compile_definitions(kvtrie_engine PRIVATE KVTRIE_LLAMA_SERVER="${KVTRIE_LLAMA_SERVER}"
  KVTRIE_REGRESSION_MODULE="$<TARGET_FILE_NAME:kvtrie_regression>")
add_dependencies(kvtrie_engine kvtrie_regression)
precompile_common_headers(kvtrie_engine)

if(KVTRIE_WITH_LLAMA)
  add_library(kvtrie_llama MODULE linked/attention_ggml.cpp linked/backward_ggml.cpp
    linked/llama_engine.cpp linked/tape_ggml.cpp
    ${PROJECT_SOURCE_DIR}/format/os/library.cpp ${PROJECT_SOURCE_DIR}/format/os/this_process.cpp)
  target_include_directories(kvtrie_llama PRIVATE ${PROJECT_SOURCE_DIR})
  # Later builds deprecate calls that earlier ones have no other form of.
  target_compile_options(kvtrie_llama PRIVATE -Wno-deprecated-declarations -Wno-shadow)
  target_link_libraries(kvtrie_llama PRIVATE kvtrie_fmt ${CMAKE_DL_LIBS})
  if(KVTRIE_LLAMA_DIR)
    # Everything is named by its path and put first, since the environment has a llama.cpp too.
    find_path(own_include llama.h PATHS ${KVTRIE_LLAMA_DIR}/include NO_DEFAULT_PATH NO_CACHE REQUIRED)
    target_include_directories(kvtrie_llama BEFORE PRIVATE ${own_include})
    foreach(name llama ggml ggml-base)
      find_library(own_${name} ${name} PATHS ${KVTRIE_LLAMA_DIR} PATH_SUFFIXES lib lib64
                   NO_DEFAULT_PATH NO_CACHE REQUIRED)
      target_link_libraries(kvtrie_llama PRIVATE ${own_${name}})
    endforeach()
    cmake_path(GET own_llama PARENT_PATH own_lib)
    string(PREPEND CMAKE_CXX_FLAGS "-Wl,-rpath,${own_lib} ")
  else()
    find_package(llama REQUIRED)
    target_link_libraries(kvtrie_llama PRIVATE llama)
  endif()
  add_dependencies(kvtrie_engine kvtrie_llama)
endif()
