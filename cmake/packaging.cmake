# `cmake --install`, and `cpack` for a .deb.
install(TARGETS shim rdmashim rdmashim-runtime)
install(FILES packaging/rdmashim.1 packaging/rdmashim-runtime.1
        DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES packaging/completion.bash RENAME rdmashim
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES packaging/completion.zsh RENAME _rdmashim
        DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/site-functions)
install(DIRECTORY docs examples DESTINATION ${CMAKE_INSTALL_DOCDIR} USE_SOURCE_PERMISSIONS
        PATTERN __pycache__ EXCLUDE)
install(FILES README.md CHANGELOG.md CONTRIBUTING.md DESTINATION ${CMAKE_INSTALL_DOCDIR})

# It is enabled by this link, and does nothing but on a Slurm node.
set(units lib/systemd/system)
file(CREATE_LINK ../rdmashim-guard.service ${PROJECT_BINARY_DIR}/rdmashim-guard.service SYMBOLIC)
install(FILES packaging/rdmashim-guard.service DESTINATION ${units})
install(FILES ${PROJECT_BINARY_DIR}/rdmashim-guard.service
        DESTINATION ${units}/multi-user.target.wants)

# The loader finds a bare LD_PRELOAD=librdmashim.so in /usr/local/lib only through its cache.
install(CODE [[
  if(NOT DEFINED ENV{DESTDIR} AND CMAKE_INSTALL_PREFIX MATCHES "^/usr(/local)?/?$")
    execute_process(COMMAND /sbin/ldconfig ERROR_QUIET)
  endif()
]])

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The rdmashim project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "RDMA and GPUDirect for unmodified programs, under a policy")
set(CPACK_PACKAGE_DESCRIPTION
    "A preloaded library, a broker and an OCI runtime wrapper that vet every device command.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION admin)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= 2.28)")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "runc | crun")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_SOURCE_DIR}/packaging/triggers
    ${PROJECT_SOURCE_DIR}/packaging/prerm)
set(CPACK_STRIP_FILES ON)
include(CPack)
