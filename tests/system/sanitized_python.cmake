if(GPUOPS_SANITIZE AND NOT GPUOPS_SANITIZE MATCHES "fuzzer")
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Embed)
    # ASan looks for the C++ runtime only at the start, and NumPy throws exceptions.
    gpuops_test_program(sanitized-python SOURCES system/sanitized_python.c
        LIBRARIES Python::Python -Wl,--no-as-needed stdc++)
    set_target_properties(sanitized-python PROPERTIES ENABLE_EXPORTS ON)
endif()
