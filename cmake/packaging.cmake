# `cmake --install`, and `cpack` for a .deb and an .rpm.
install(TARGETS shim rdmashim rdmashim-runtime)
# kubectl finds its plug-ins by name.
file(CREATE_LINK rdmashim ${PROJECT_BINARY_DIR}/kubectl-rdmashim SYMBOLIC)
install(FILES ${PROJECT_BINARY_DIR}/kubectl-rdmashim DESTINATION ${CMAKE_INSTALL_BINDIR})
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

# Likewise, and it does nothing until the node has the site's key and an address.
if(TARGET packaged_agent)
  install(TARGETS packaged_agent)
  install(FILES packaging/rdmashim-agent.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
  file(CREATE_LINK ../rdmashim-agent.service ${PROJECT_BINARY_DIR}/rdmashim-agent.service SYMBOLIC)
  install(FILES packaging/rdmashim-agent.service DESTINATION ${units})
  install(FILES ${PROJECT_BINARY_DIR}/rdmashim-agent.service
          DESTINATION ${units}/multi-user.target.wants)
endif()

# The loader finds a bare LD_PRELOAD=librdmashim.so in /usr/local/lib only through its cache.
install(CODE [[
  if(NOT DEFINED ENV{DESTDIR} AND CMAKE_INSTALL_PREFIX MATCHES "^/usr(/local)?/?$")
    execute_process(COMMAND /sbin/ldconfig ERROR_QUIET)
  endif()
]])

# What only the packages have: see packaging/removal.sh.
set(in_packages COMPONENT packages EXCLUDE_FROM_ALL)
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} rdmashim ALL /
                                 ${PROJECT_BINARY_DIR} rdmashim packages /)
install(PROGRAMS packaging/removal.sh RENAME removal DESTINATION lib/rdmashim ${in_packages})
install(PROGRAMS packaging/placeholders/runtime.sh RENAME rdmashim-runtime
        DESTINATION lib/rdmashim/placeholders ${in_packages})
set(missing_modules "")
foreach(kind spank pam)
  if(NOT TARGET ${kind}_rdmashim)
    string(APPEND missing_modules " ${kind}_rdmashim.so")
    continue()
  endif()
  add_library(${kind}_placeholder MODULE packaging/placeholders/${kind}.c)
  target_include_directories(${kind}_placeholder SYSTEM PRIVATE ${${kind}_headers})
  set_target_properties(${kind}_placeholder PROPERTIES PREFIX "" OUTPUT_NAME ${kind}_rdmashim
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/placeholders)
  add_dependencies(${kind}_rdmashim ${kind}_placeholder)
  install(TARGETS ${kind}_placeholder LIBRARY DESTINATION lib/rdmashim/placeholders ${in_packages})
endforeach()
if(NOT TARGET packaged_agent)
  set(lacks_agent yes)
endif()
if(TARGET pam_placeholder)
  target_link_libraries(pam_placeholder PRIVATE pam)
endif()

# dpkg and rpm run the same four scripts. rpm expands each `%` in them.
set(scripts ${PROJECT_BINARY_DIR}/package_scripts)
foreach(script preinst postinst prerm postrm)
  configure_file(packaging/${script}.sh ${scripts}/${script} @ONLY)
  list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${scripts}/${script})
endforeach()
list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_SOURCE_DIR}/packaging/triggers)
set(CPACK_RPM_PRE_INSTALL_SCRIPT_FILE ${scripts}/preinst)
set(CPACK_RPM_POST_INSTALL_SCRIPT_FILE ${scripts}/postinst)
set(CPACK_RPM_PRE_UNINSTALL_SCRIPT_FILE ${scripts}/prerm)
set(CPACK_RPM_POST_UNINSTALL_SCRIPT_FILE ${scripts}/postrm)

set(CPACK_PACKAGE_CONTACT "The rdmashim project")
set(CPACK_PACKAGE_VENDOR ${CPACK_PACKAGE_CONTACT})
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "RDMA and GPUDirect for unmodified programs, under a policy")
set(CPACK_PACKAGE_DESCRIPTION
    "A preloaded library, a broker and an OCI runtime wrapper that vet every device command.")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PACKAGE_RELOCATABLE OFF)

# Each format's own tools find the libraries and versions that the built files need.
set(CPACK_GENERATOR "")
find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
find_program(RPMBUILD rpmbuild)
if(RPMBUILD)
  list(APPEND CPACK_GENERATOR RPM)
endif()
if(DPKG_SHLIBDEPS OR NOT RPMBUILD)
  list(APPEND CPACK_GENERATOR DEB)
endif()

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION admin)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "runc | crun")

set(CPACK_RPM_FILE_NAME RPM-DEFAULT)
set(CPACK_RPM_PACKAGE_GROUP "System Environment/Base")
set(CPACK_RPM_PACKAGE_DESCRIPTION ${CPACK_PACKAGE_DESCRIPTION})
set(CPACK_RPM_PACKAGE_AUTOREQ yes)
set(CPACK_RPM_PACKAGE_AUTOPROV no)
set(CPACK_RPM_PACKAGE_REQUIRES_POST "coreutils, grep")
set(CPACK_RPM_PACKAGE_REQUIRES_PRE coreutils)
set(CPACK_RPM_PACKAGE_REQUIRES_PREUN "coreutils, grep")
set(CPACK_RPM_PACKAGE_REQUIRES_POSTUN "coreutils, grep, sed")
set(CPACK_RPM_SPEC_MORE_DEFINE "%define _build_id_links none")
# Other packages own these.
set(CPACK_RPM_EXCLUDE_FROM_AUTO_FILELIST_ADDITION
    /usr/${CMAKE_INSTALL_LIBDIR} /usr/lib/systemd /usr/${units} /usr/${units}/multi-user.target.wants
    /usr/share/bash-completion /usr/share/bash-completion/completions /usr/share/man
    /usr/share/man/man1 /usr/share/zsh /usr/share/zsh/site-functions)

# Slurm loads only a plug-in that was built for its own release. A host need not have Slurm, so the
# packages exclude the other releases and require none.
if(TARGET spank_rdmashim)
  file(GLOB headers ${spank_headers}/slurm/slurm.h ${spank_headers}/slurm/slurm_version.h)
  foreach(header IN LISTS headers)
    file(STRINGS ${header} line REGEX "^#define[ \t]+SLURM_VERSION_NUMBER[ \t]")
    if(line MATCHES "0x(..)(..)..")
      math(EXPR year 0x${CMAKE_MATCH_1})
      math(EXPR month 0x${CMAKE_MATCH_2})
    endif()
  endforeach()
  if(NOT year)
    message(FATAL_ERROR "${spank_headers}/slurm has no SLURM_VERSION_NUMBER")
  endif()
  math(EXPR next_month "${month} + 1")
  string(REGEX REPLACE "\\.(.)$" ".0\\1" slurm ${year}.${month})
  string(REGEX REPLACE "\\.(.)$" ".0\\1" next_slurm ${year}.${next_month})

  # So that a build for a later Slurm is an upgrade.
  set(CPACK_DEBIAN_PACKAGE_RELEASE 1+slurm${slurm})
  set(CPACK_RPM_PACKAGE_RELEASE 1.slurm${slurm})
  foreach(name slurmd slurm-client slurm-smd)
    list(APPEND breaks "${name} (<< ${slurm}~)" "${name} (>= ${next_slurm}~)")
  endforeach()
  list(JOIN breaks ", " CPACK_DEBIAN_PACKAGE_BREAKS)
  foreach(name slurm slurm-ohpc)
    list(APPEND conflicts "${name} < ${slurm}" "${name} >= ${next_slurm}")
  endforeach()
  list(JOIN conflicts ", " CPACK_RPM_PACKAGE_CONFLICTS)
endif()
include(CPack)
