# What `cmake --install` and a wheel hold. Modules lie in lib/kvtrie, where module_path finds them.
set(modules kvtrie_regression kvtrie-hdf5)
if(KVTRIE_WITH_LLAMA)
  list(APPEND modules kvtrie_llama)
endif()

if(SKBUILD)
  # A wheel brings every library but the C library. What Python loads may find an older libstdc++
  # there already, and so has its own inside.
  foreach(target kvtrie_python kvtrie_regression)
    target_link_options(${target} PRIVATE -static-libstdc++ LINKER:--exclude-libs,libstdc++.a)
  endforeach()
  install(TARGETS kvtrie RUNTIME_DEPENDENCY_SET needed DESTINATION kvtrie/bin)
  install(TARGETS kvtrie_python RUNTIME_DEPENDENCY_SET needed DESTINATION kvtrie)
  install(TARGETS ${modules} RUNTIME_DEPENDENCY_SET needed DESTINATION kvtrie/lib/kvtrie)
  install(RUNTIME_DEPENDENCY_SET needed DESTINATION kvtrie/lib/kvtrie
    PRE_EXCLUDE_REGEXES "^(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util))\\.so"
    POST_EXCLUDE_REGEXES "^/(usr/)?lib")
  install(SCRIPT ${PROJECT_SOURCE_DIR}/tools/python/relocate.cmake)
  return()
endif()

set_target_properties(kvtrie kvtrie_library ${modules} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS kvtrie DESTINATION bin)
install(TARGETS ${modules} DESTINATION lib/kvtrie)
install(TARGETS kvtrie_library EXPORT kvtrie DESTINATION lib)
install(DIRECTORY ${PROJECT_BINARY_DIR}/include/ DESTINATION include)
install(EXPORT kvtrie NAMESPACE kvtrie:: FILE kvtrieConfig.cmake DESTINATION lib/cmake/kvtrie)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(kvtrieConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/kvtrieConfigVersion.cmake DESTINATION lib/cmake/kvtrie)
install(CODE "set(program $<TARGET_FILE:kvtrie>)")
install(CODE [[
  foreach(place bash-completion/completions/kvtrie fish/vendor_completions.d/kvtrie.fish)
    set(path "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/share/${place}")
    cmake_path(GET path PARENT_PATH folder)
    file(MAKE_DIRECTORY "${folder}")
    string(SUBSTRING ${place} 0 4 shell)
    execute_process(COMMAND "${program}" completion ${shell} OUTPUT_FILE "${path}" COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
]])
