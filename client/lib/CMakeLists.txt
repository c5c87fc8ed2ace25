# The Python module links the same objects, so that it needs no library beside it.
add_library(gpuops_objects OBJECT
    address.c array.c array_calls.c call.c channel.c collections.c connect.c connection.c descriptors.c fork.c
    job.c job_calls.c loan.c named.c operand.c post.c program.c program_calls.c progress.c reply.c
    search.c send.c snapshot.c staging.c store.c nontemporal.c transfer.c variables.c watch.c
    bundles.c function.c)
target_link_libraries(gpuops_objects PUBLIC gpuops_wire Threads::Threads)

add_library(gpuops SHARED)
add_library(gpuops::gpuops ALIAS gpuops)
target_link_libraries(gpuops PRIVATE gpuops_objects)
target_include_directories(gpuops INTERFACE
    "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/client/include>"
    "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_options(gpuops PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/gpuops.map" LINKER:--exclude-libs,ALL)
set_target_properties(gpuops PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION 0 INSTALL_RPATH ""
    LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/gpuops.map")

include(CMakePackageConfigHelpers)
write_basic_package_version_file(gpuopsConfigVersion.cmake COMPATIBILITY SameMajorVersion)

# Relative to the .pc file, so that `cmake --install --prefix` gives a tree that works.
file(RELATIVE_PATH pc_to_include
    "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(gpuops.pc.in gpuops.pc @ONLY)

install(TARGETS gpuops EXPORT gpuops LIBRARY COMPONENT client)
install(FILES ../include/gpuops.h TYPE INCLUDE COMPONENT client)
install(EXPORT gpuops NAMESPACE gpuops:: FILE gpuopsConfig.cmake
    DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/gpuops" COMPONENT client)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/gpuopsConfigVersion.cmake"
    DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/gpuops" COMPONENT client)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/gpuops.pc"
    DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig" COMPONENT client)
