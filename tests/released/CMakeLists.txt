# What each release promised, against this build. record.py says how to add a release.
set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(python /usr/bin/python3 -B)
set(programs $<TARGET_FILE_DIR:rdmashim>)
set(released_builds ${PROJECT_BINARY_DIR}/released)

add_test(NAME Released.StoredFilesOpenWhole
         COMMAND ${python} ${here}/test_stored_files.py ${programs} ${PROJECT_SOURCE_DIR})
add_test(NAME Released.InterfaceIsKept
         COMMAND ${python} ${here}/test_interface.py ${programs} ${PROJECT_SOURCE_DIR}
                 ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR})
add_test(NAME Released.ComparisonsCanFail COMMAND ${python} ${here}/test_facts.py)
add_guest_test(NAME Released.LiveOutputIsKept LABEL guest
               COMMAND ${python} ${here}/test_live_output.py ${programs})

add_test(NAME Released.BuildsFromHistory
         COMMAND ${python} ${here}/build_releases.py --repository ${PROJECT_SOURCE_DIR}
                 --into ${released_builds} --cmake ${CMAKE_COMMAND}
                 --compiler ${CMAKE_CXX_COMPILER})
set_tests_properties(Released.BuildsFromHistory PROPERTIES LABELS soak TIMEOUT 1800
                     FIXTURES_SETUP released_builds)
if(TARGET packaged_agent)
  add_guest_test(NAME Released.AllNodesReachesItsSandboxes LABEL soak FIXTURE released_builds
                 COMMAND ${python} ${here}/test_all_nodes.py ${programs} ${released_builds})
endif()
add_guest_test(NAME Released.ContainerSurvivesUpgrade LABEL soak FIXTURE released_builds
               COMMAND ${python} ${here}/test_upgrade.py ${programs} ${released_builds})
