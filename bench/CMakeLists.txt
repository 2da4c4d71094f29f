find_package(benchmark REQUIRED)

add_executable(benchmarks request_bench.cc)
target_link_libraries(benchmarks PRIVATE rdmashim_broker benchmark::benchmark_main)
