# The benchmark uses it too.
add_library(standin_cluster STATIC standin_cluster.cc)
target_link_libraries(standin_cluster PUBLIC rdmashim_agent_leases)

add_executable(lease_tests directory_test.cc)
target_compile_options(lease_tests PRIVATE -O0)
target_link_libraries(lease_tests PRIVATE standin_cluster GTest::gmock_main)
gtest_discover_tests(lease_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES LABELS unit)

if(TARGET rdmashim-agent)
  target_sources(lease_tests PRIVATE api_client_test.cc)
  target_link_libraries(lease_tests PRIVATE rdmashim_agent_https rdmashim_agent_link)
endif()
