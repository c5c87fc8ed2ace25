# The daemon links these too, to load files at its start.
add_library(gpuops_npy STATIC "${PROJECT_SOURCE_DIR}/proto/npy.c")
target_link_libraries(gpuops_npy PUBLIC gpuops_common)

add_library(gpuops_safetensors STATIC "${PROJECT_SOURCE_DIR}/proto/safetensors.c")
target_link_libraries(gpuops_safetensors PUBLIC gpuops_common PkgConfig::JANSSON)

add_library(gpuops_table STATIC cell.c layout.c number.c sheet.c table.c)
target_link_libraries(gpuops_table PUBLIC gpuops_common m)

pkg_check_modules(NCURSES REQUIRED IMPORTED_TARGET ncursesw)
add_executable(gpuopsctl
    main.c arguments.c session.c input.c output.c progress.c replace.c evaluate.c named.c kernel.c
    source.c listing.c report.c top.c bench.c workload_arithmetic.c workload_search.c)
target_link_libraries(gpuopsctl PRIVATE
    gpuops gpuops_npy gpuops_safetensors gpuops_table PkgConfig::NCURSES)
install(TARGETS gpuopsctl COMPONENT client)
