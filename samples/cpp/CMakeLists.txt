# Also a project of its own: cmake -S samples/cpp -B sample -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(kvtrie_sample LANGUAGES CXX)

if(NOT TARGET kvtrie::kvtrie)
  find_package(kvtrie REQUIRED)
endif()
add_executable(kvtrie_sample sample.cpp)
target_link_libraries(kvtrie_sample PRIVATE kvtrie::kvtrie)
