# The daemon links this too, to load files at its start.
add_library(gpuops_npy STATIC "${PROJECT_SOURCE_DIR}/proto/npy.c")
target_link_libraries(gpuops_npy PUBLIC gpuops_common)

find_library(CSV_LIBRARY csv REQUIRED)
add_library(gpuops_table STATIC number.c sheet.c table.c)
target_link_libraries(gpuops_table PUBLIC gpuops_common m PRIVATE "${CSV_LIBRARY}")
