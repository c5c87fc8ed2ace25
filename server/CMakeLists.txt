# Each folder uses only those added before it.
add_subdirectory(base)
add_subdirectory(sandbox)
add_subdirectory(expr)
