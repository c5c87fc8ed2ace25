# NVRTC, for gpuops-compiler. It is loaded at run time, from wherever the toolkit then is.
# In conda's layout, CMake's folder of programs has nvcc alone.
get_filename_component(compiler_folder "${CMAKE_CUDA_COMPILER}" DIRECTORY)
find_path(GPUOPS_PTXAS_FOLDER ptxas HINTS "${CUDAToolkit_BIN_DIR}" "${compiler_folder}" REQUIRED)
get_filename_component(toolkit_root "${GPUOPS_PTXAS_FOLDER}" DIRECTORY)
file(RELATIVE_PATH library_folder "${toolkit_root}" "${CUDAToolkit_LIBRARY_DIR}")

add_library(gpuops_toolkit STATIC toolkit.c)
target_include_directories(gpuops_toolkit SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(gpuops_toolkit PRIVATE
    TOOLKIT_MAJOR=${CUDAToolkit_VERSION_MAJOR}
    "TOOLKIT_ROOT=\"${toolkit_root}\""
    "TOOLKIT_LIBRARY_FOLDER=\"${library_folder}\"")
target_link_libraries(gpuops_toolkit PUBLIC gpuops_common ${CMAKE_DL_LIBS})
