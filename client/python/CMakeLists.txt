find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
    if(SKBUILD)
        message(FATAL_ERROR "The gpuops package needs the headers of Python 3.11 or later")
    endif()
    message(STATUS "No headers of Python 3.11 or later: leaving out the Python package")
    return()
endif()

set(package "${GPUOPS_PRIVATE_OUTPUT}/python/gpuops")
file(GLOB files CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/gpuops"
    gpuops/*.py gpuops/numpy/*.py gpuops/onnx/*.py gpuops/*.pyi gpuops/py.typed)
foreach(file IN LISTS files)
    configure_file("gpuops/${file}" "${package}/${file}" COPYONLY)
endforeach()

# The stable ABI and no NumPy C API: one binary serves every later Python and NumPy.
add_library(gpuops_python MODULE
    src/collections.c src/dlpack.c src/handle.c src/kernels.c src/mapping.c src/module.c
    src/requests.c src/session.c src/values.c)
target_compile_definitions(gpuops_python PRIVATE Py_LIMITED_API=0x030B0000)
if(GPUOPS_SANITIZE MATCHES address)
    # greenlet copies these files' frames while they wait, and would read their red zones.
    target_compile_options(gpuops_python PRIVATE
        $<IF:$<C_COMPILER_ID:GNU>,--param=asan-stack=0,-mllvm=-asan-stack=0>)
endif()
target_link_libraries(gpuops_python PRIVATE gpuops_objects Python::Module ${CMAKE_DL_LIBS})
target_link_options(gpuops_python PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/src/core.map")
set_target_properties(gpuops_python PROPERTIES
    OUTPUT_NAME _core PREFIX "" SUFFIX .abi3.so INSTALL_RPATH ""
    LIBRARY_OUTPUT_DIRECTORY "${package}")

if(SKBUILD)
    install(TARGETS gpuops_python DESTINATION gpuops COMPONENT wheel)
else()
    # Compiling the sources takes longer than all the rest of a first result, and an installed tree
    # is not writable by its users.
    execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND "${Python_EXECUTABLE}" -m compileall -q -f
        --invalidation-mode checked-hash -d gpuops "${package}")
    install(DIRECTORY "${package}/__pycache__" DESTINATION "${GPUOPS_PRIVATE_DIR}/python/gpuops"
        COMPONENT client)
    list(TRANSFORM files PREPEND gpuops/)
    install(TARGETS gpuops_python DESTINATION "${GPUOPS_PRIVATE_DIR}/python/gpuops" COMPONENT client)
    install(DIRECTORY "${package}/numpy" "${package}/onnx"
        DESTINATION "${GPUOPS_PRIVATE_DIR}/python/gpuops" COMPONENT client)
    list(FILTER files EXCLUDE REGEX "/(numpy|onnx)/")
    install(FILES ${files} DESTINATION "${GPUOPS_PRIVATE_DIR}/python/gpuops" COMPONENT client)
endif()
