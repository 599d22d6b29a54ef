find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

sources_below(sources)
nanobind_add_module(kvtrie_python NB_SUPPRESS_WARNINGS ${sources})
target_compile_options(nanobind-static PRIVATE -w)
# Debian's pyconfig.h includes a file in /usr/include, where conda-forge's compiler does not look.
list(GET Python_INCLUDE_DIRS 0 headers)
cmake_path(GET headers PARENT_PATH above)
target_compile_options(nanobind-static PUBLIC -idirafter${above})
target_link_libraries(kvtrie_python PRIVATE kvtrie_api kvtrie_engine)
target_link_options(kvtrie_python PRIVATE LINKER:--exclude-libs,ALL)
target_compile_definitions(kvtrie_python PRIVATE KVTRIE_VERSION="${PROJECT_VERSION}")

# build/python is the package as a wheel has it, made of links.
set(package ${PROJECT_BINARY_DIR}/python/kvtrie)
set_target_properties(kvtrie_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/lib)
file(CREATE_LINK ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} ${package}/lib/kvtrie SYMBOLIC)
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kvtrie kvtrie/*.py kvtrie/*.pyi kvtrie/py.typed)
foreach(source IN LISTS sources)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kvtrie/${source} ${package}/${source} SYMBOLIC)
endforeach()
