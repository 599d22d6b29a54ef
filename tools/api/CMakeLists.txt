sources_below(sources)
add_library(kvtrie_api OBJECT ${sources})
target_compile_options(kvtrie_api PRIVATE -O1)
precompile_common_headers(kvtrie_api ${PROJECT_SOURCE_DIR}/tools/library/repository.h)
target_link_libraries(kvtrie_api PUBLIC kvtrie_repository)

# A package has no library: its interface has the standard library's types, so it must be built with
# the compiler of the program that links it.
if(KVTRIE_BUNDLE)
  return()
endif()

# It exports nothing of the libraries inside it. libstdc++ is among them, since a program that links
# it may have an older one.
add_library(kvtrie_library SHARED)
add_library(kvtrie::kvtrie ALIAS kvtrie_library)
target_link_libraries(kvtrie_library PRIVATE kvtrie_api)
if(LINUX)
  target_link_options(kvtrie_library PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
endif()
target_compile_features(kvtrie_library PUBLIC cxx_std_20)
set_target_properties(kvtrie_library PROPERTIES OUTPUT_NAME kvtrie EXPORT_NAME kvtrie SOVERSION 1)

configure_file(kvtrie.h ${PROJECT_BINARY_DIR}/include/kvtrie/kvtrie.h COPYONLY)
configure_file(${PROJECT_SOURCE_DIR}/codec/error_type.h ${PROJECT_BINARY_DIR}/include/kvtrie/codec/error_type.h COPYONLY)
target_include_directories(kvtrie_library INTERFACE
  $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include> $<INSTALL_INTERFACE:include>)
