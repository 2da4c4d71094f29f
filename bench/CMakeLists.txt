find_package(benchmark REQUIRED)

add_executable(benchmarks request_bench.cc view_bench.cc)
target_link_libraries(benchmarks PRIVATE sysfs_tree benchmark::benchmark_main)
