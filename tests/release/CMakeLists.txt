# test_release_cpp.py compiles and runs the program. This target puts it in the compile database, so
# that clang-tidy can check it.
add_executable(kvtrie_release_program EXCLUDE_FROM_ALL program.cpp)
target_link_libraries(kvtrie_release_program PRIVATE kvtrie::kvtrie)
