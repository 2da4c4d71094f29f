find_package(benchmark REQUIRED)

add_executable(benchmarks broker_bench.cc hosts_bench.cc process_bench.cc request_bench.cc
               view_bench.cc)
set_target_properties(benchmarks PROPERTIES UNITY_BUILD ${RDMASHIM_UNITY})
target_link_libraries(benchmarks PRIVATE shim_client sysfs_tree benchmark::benchmark_main)

add_executable(scale scale.cc)
pkg_check_modules(ibverbs REQUIRED IMPORTED_TARGET libibverbs)
target_link_libraries(scale PRIVATE rdmashim_broker PkgConfig::ibverbs)

add_executable(connected connected.cc)
target_link_libraries(connected PRIVATE PkgConfig::ibverbs)

add_executable(setup setup.cc)
pkg_check_modules(rdmacm REQUIRED IMPORTED_TARGET librdmacm)
target_link_libraries(setup PRIVATE PkgConfig::ibverbs PkgConfig::rdmacm)

# It is built with the distribution's headers, and run with conda-forge's libraries.
pkg_check_modules(clients IMPORTED_TARGET ucx libfabric)
if(clients_FOUND)
  add_executable(clients EXCLUDE_FROM_ALL clients.cc)
  target_link_libraries(clients PRIVATE PkgConfig::clients -Wl,--as-needed)
endif()

add_executable(without_landlock without_landlock.cc)
target_link_libraries(without_landlock PRIVATE static_seccomp)

add_executable(pods pods.cc)
target_link_libraries(pods PRIVATE standin_cluster)

add_executable(gpu_calls gpu_calls.cc)

add_executable(gpu_helper_calls gpu_helper_calls.cc)
# Static as a broker is, because the helper is the same program started again.
target_link_libraries(gpu_helper_calls PRIVATE rdmashim_broker ${static_link})
set_target_properties(gpu_helper_calls PROPERTIES SKIP_BUILD_RPATH ON)

if(TARGET packaged_agent)
  add_executable(links links.cc)
  target_link_libraries(links PRIVATE rdmashim_agent_link)
endif()
