# Builds a static HDF5 with its two standard filters, deflate and szip, and nothing else.
include(ExternalProject)

fetch(zlib https://github.com/madler/zlib.git GIT_TAG v1.3.1)
add_bundled(kvtrie::zlib ${source} ${source}/[!g]*.c)
set(filter_headers ${source})

fetch(libaec https://github.com/Deutsches-Klimarechenzentrum/libaec.git GIT_TAG v1.1.3)
set(generated ${PROJECT_BINARY_DIR}/libaec)
block()
  set(PROJECT_VERSION_MAJOR 1)
  set(PROJECT_VERSION_MINOR 1)
  set(PROJECT_VERSION_PATCH 3)
  configure_file(${source}/include/libaec.h.in ${generated}/libaec.h)
endblock()
file(CONFIGURE OUTPUT ${generated}/config.h CONTENT "#define HAVE_DECL___BUILTIN_CLZLL 1\n")
add_bundled(kvtrie::libaec "${source}/include;${generated}" ${source}/src/*code*.c
            ${source}/src/sz_compat.c ${source}/src/vector.c)
list(APPEND filter_headers ${source}/include ${generated})
set(definitions "-DH5_HAVE_FILTER_DEFLATE -DH5_HAVE_ZLIB_H -DH5_HAVE_FILTER_SZIP -DH5_HAVE_SZLIB_H")

fetch(hdf5 https://github.com/HDFGroup/hdf5.git GIT_TAG hdf5_1.14.5)
if(WIN32)
  # HDF5 counts on vasprintf, and on files of over 2 GiB. MinGW's headers give them only with these.
  string(APPEND definitions " -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64")
endif()
set(built ${PROJECT_BINARY_DIR}/hdf5)
set(left_out BUILD_SHARED_LIBS BUILD_TESTING HDF5_BUILD_EXAMPLES HDF5_BUILD_HL_LIB HDF5_BUILD_TOOLS
    HDF5_BUILD_UTILS HDF5_ENABLE_Z_LIB_SUPPORT HDF5_ENABLE_SZIP_SUPPORT
    HDF5_ENABLE_ALL_WARNINGS HDF5_ENABLE_NONSTANDARD_FEATURE_FLOAT16)
list(TRANSFORM left_out REPLACE ".+" "-D\\0=OFF")
ExternalProject_Add(bundled_hdf5 SOURCE_DIR ${source} BINARY_DIR ${built} EXCLUDE_FROM_ALL ON
  CMAKE_ARGS ${left_out} -DCMAKE_BUILD_TYPE=Release -DHDF5_DISABLE_COMPILER_WARNINGS=ON
    -DCMAKE_TOOLCHAIN_FILE=${CMAKE_TOOLCHAIN_FILE} -DCMAKE_C_COMPILER=${CMAKE_C_COMPILER}
    "-DCMAKE_C_FLAGS=${CMAKE_C_FLAGS} ${definitions}" "-DCMAKE_C_FLAGS_RELEASE=-O1 -DNDEBUG"
    -DCMAKE_POSITION_INDEPENDENT_CODE=ON
  CMAKE_CACHE_ARGS "-DCMAKE_C_STANDARD_INCLUDE_DIRECTORIES:STRING=${filter_headers}"
  BUILD_COMMAND ${CMAKE_COMMAND} --build . --target hdf5-static
  INSTALL_COMMAND "" BUILD_BYPRODUCTS ${built}/bin/libhdf5.a LOG_CONFIGURE ON LOG_BUILD ON
  LOG_OUTPUT_ON_FAILURE ON)
file(MAKE_DIRECTORY ${built}/src)
add_headers(HDF5::HDF5 ${source}/src ${source}/src/H5FDsubfiling ${built}/src)
target_link_libraries(HDF5::HDF5 INTERFACE ${built}/bin/libhdf5.a kvtrie::zlib kvtrie::libaec ${CMAKE_DL_LIBS}
  $<$<PLATFORM_ID:Windows>:shlwapi>)
add_dependencies(HDF5::HDF5 bundled_hdf5)
