# NVRTC, for gpuops-compiler. It is loaded at run time, from wherever the toolkit then is.
get_filename_component(toolkit_root "${CUDAToolkit_BIN_DIR}" DIRECTORY)
file(RELATIVE_PATH library_folder "${toolkit_root}" "${CUDAToolkit_LIBRARY_DIR}")

add_library(gpuops_toolkit STATIC toolkit.c)
target_include_directories(gpuops_toolkit SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(gpuops_toolkit PRIVATE
    TOOLKIT_MAJOR=${CUDAToolkit_VERSION_MAJOR}
    "TOOLKIT_ROOT=\"${toolkit_root}\""
    "TOOLKIT_LIBRARY_FOLDER=\"${library_folder}\"")
target_link_libraries(gpuops_toolkit PUBLIC gpuops_common ${CMAKE_DL_LIBS})
