# rdmashim-agent, and the target `image`: build/image, the whole tree of the Helm chart's image.
# The agent is linked dynamically, as it has TLS. So it is in that image, and in no package.
pkg_check_modules(openssl QUIET openssl>=3)
find_path(ASIO_INCLUDE_DIR asio/io_context.hpp)
if(openssl_FOUND AND ASIO_INCLUDE_DIR)
  target_include_directories(rdmashim_agent_link SYSTEM PUBLIC ${ASIO_INCLUDE_DIR}
                             ${openssl_INCLUDE_DIRS})
  # By name, so that a static program gets the archives.
  target_link_libraries(rdmashim_agent_link PUBLIC ${openssl_LDFLAGS})
else()
  set_target_properties(rdmashim_agent_link PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

pkg_check_modules(httplib QUIET IMPORTED_TARGET cpp-httplib openssl)
if(NOT httplib_FOUND OR RDMASHIM_SANITIZE OR CMAKE_CROSSCOMPILING)
  message(STATUS "Without cpp-httplib and OpenSSL, rdmashim-agent is not built")
  set_target_properties(rdmashim_agent_https PROPERTIES EXCLUDE_FROM_ALL ON)
  return()
endif()
target_link_libraries(rdmashim_agent_https PUBLIC PkgConfig::httplib)

add_executable(rdmashim-agent agent/main.cc)
target_compile_definitions(rdmashim-agent PRIVATE RDMASHIM_VERSION="${PROJECT_VERSION}")
target_link_libraries(rdmashim-agent PRIVATE rdmashim_agent_https CLI11::CLI11)

set(image_files $<TARGET_FILE:rdmashim-agent> $<TARGET_FILE:rdmashim>
    $<TARGET_FILE:rdmashim-runtime> $<TARGET_FILE:shim>)
add_custom_target(image VERBATIM
  COMMAND ${PROJECT_SOURCE_DIR}/cmake/make_image.sh ${PROJECT_BINARY_DIR}/image ${image_files})
add_dependencies(image rdmashim-agent rdmashim rdmashim-runtime shim)
