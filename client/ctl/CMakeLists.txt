# The daemon links these too, to load files at its start.
add_library(gpuops_npy STATIC "${PROJECT_SOURCE_DIR}/proto/npy.c")
target_link_libraries(gpuops_npy PUBLIC gpuops_common)

add_library(gpuops_safetensors STATIC
    "${PROJECT_SOURCE_DIR}/proto/safetensors.c" "${PROJECT_SOURCE_DIR}/proto/json_text.c")
target_link_libraries(gpuops_safetensors PUBLIC gpuops_common PkgConfig::JANSSON)

pkg_check_modules(ZLIB REQUIRED IMPORTED_TARGET zlib)
add_library(gpuops_bundle_file STATIC
    "${PROJECT_SOURCE_DIR}/proto/bundle_file.c" "${PROJECT_SOURCE_DIR}/proto/zip.c")
target_link_libraries(gpuops_bundle_file PUBLIC gpuops_npy gpuops_safetensors PkgConfig::ZLIB)

add_library(gpuops_table STATIC
    cell.c columns.c layout.c number.c records.c sheet.c table.c table_cells.c table_rows.c
    table_total.c)
target_link_libraries(gpuops_table PUBLIC gpuops_common PkgConfig::JANSSON m)

pkg_check_modules(NCURSES REQUIRED IMPORTED_TARGET ncursesw)
add_executable(gpuopsctl
    main.c arguments.c session.c input.c output.c progress.c replace.c evaluate.c named.c kernel.c
    bundles.c source.c listing.c report.c top.c bench.c workload_arithmetic.c workload_search.c
    backup.c backup_file.c collections.c csv.c variables.c workload_records.c workload_eval.c)
target_link_libraries(gpuopsctl PRIVATE
    gpuops gpuops_bundle_file gpuops_table PkgConfig::NCURSES)
install(TARGETS gpuopsctl COMPONENT client)
