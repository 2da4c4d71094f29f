# rdmashim-agent in its two forms, and the target `image`: build/image, the whole tree of the Helm
# chart's image. Both forms use the system's OpenSSL, and so get its updates.
pkg_check_modules(openssl QUIET openssl>=3)
find_path(ASIO_INCLUDE_DIR asio/io_context.hpp)
if(NOT openssl_FOUND OR NOT ASIO_INCLUDE_DIR OR CMAKE_CROSSCOMPILING)
  message(STATUS "Without Asio and OpenSSL 3, rdmashim-agent is not built")
  set_target_properties(rdmashim_agent_link rdmashim_agent_service rdmashim_agent_https
                        PROPERTIES EXCLUDE_FROM_ALL ON)
  return()
endif()
target_include_directories(rdmashim_agent_link SYSTEM PUBLIC ${ASIO_INCLUDE_DIR}
                           ${openssl_INCLUDE_DIRS})
target_link_libraries(rdmashim_agent_link PUBLIC ${openssl_LINK_LIBRARIES})
target_link_libraries(rdmashim_agent_service PRIVATE CLI11::CLI11)
target_compile_definitions(rdmashim_agent_service PRIVATE RDMASHIM_VERSION="${PROJECT_VERSION}")

# The packages' form, build/packaged/rdmashim-agent. Other systems have an older libstdc++, and
# another name for cpp-httplib's library, so it needs neither.
add_executable(packaged_agent agent/packaged_main.cc)
target_link_libraries(packaged_agent PRIVATE rdmashim_agent_service)
target_link_options(packaged_agent PRIVATE -static-libstdc++ -Wl,--as-needed)
set_target_properties(packaged_agent PROPERTIES OUTPUT_NAME rdmashim-agent
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/packaged)

pkg_check_modules(httplib QUIET IMPORTED_TARGET cpp-httplib openssl)
if(NOT httplib_FOUND OR RDMASHIM_SANITIZE)
  message(STATUS "Without cpp-httplib, rdmashim-agent is not built for Kubernetes")
  set_target_properties(rdmashim_agent_https PROPERTIES EXCLUDE_FROM_ALL ON)
  return()
endif()
target_link_libraries(rdmashim_agent_https PUBLIC PkgConfig::httplib)

# The image's form has the commands for Kubernetes too.
add_executable(rdmashim-agent agent/main.cc)
target_link_libraries(rdmashim-agent PRIVATE rdmashim_agent_service rdmashim_agent_https
                      CLI11::CLI11)

set(image_files $<TARGET_FILE:rdmashim-agent> $<TARGET_FILE:rdmashim>
    $<TARGET_FILE:rdmashim-runtime> $<TARGET_FILE:shim>)
add_custom_target(image VERBATIM
  COMMAND ${PROJECT_SOURCE_DIR}/cmake/make_image.sh ${PROJECT_BINARY_DIR}/image ${image_files})
add_dependencies(image rdmashim-agent rdmashim rdmashim-runtime shim)
