find_package(GTest REQUIRED)
find_package(MPI COMPONENTS C)
pkg_check_modules(rdma REQUIRED IMPORTED_TARGET libibverbs librdmacm)
include(GoogleTest)

# Tests wait for the kernel, not for their own code.
add_compile_options(-O0)

add_library(sysfs_tree STATIC support/sysfs_tree.cc)
target_link_libraries(sysfs_tree PUBLIC rdmashim_broker)

add_library(test_support STATIC support/launch.cc)
target_compile_definitions(test_support PRIVATE RDMASHIM_BINARY_DIR="${PROJECT_BINARY_DIR}"
                           RDMASHIM_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_support PUBLIC sysfs_tree GTest::gmock_main)
add_dependencies(test_support shim rdmashim rdmashim-runtime)

file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.cc)
add_executable(unit_tests ${unit_sources})
target_link_libraries(unit_tests PRIVATE test_support)
gtest_discover_tests(unit_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES LABELS unit)

# Without MPI the rest still builds, and the test that runs this program fails.
if(MPI_C_FOUND)
  add_executable(mpi_allreduce programs/mpi_allreduce.cc)
  target_compile_definitions(mpi_allreduce PRIVATE OMPI_SKIP_MPICXX)
  target_link_libraries(mpi_allreduce PRIVATE MPI::MPI_C)
endif()
add_library(early_thread MODULE programs/early_thread.cc)

# One guest serves all of these. If it does not start, CTest reports each of them as failed.
set(guest python3 ${CMAKE_CURRENT_SOURCE_DIR}/vm/guest.py --state ${PROJECT_BINARY_DIR}/guest)
add_test(NAME Guest.Starts COMMAND ${guest} start)
add_test(NAME Guest.Stops COMMAND ${guest} stop)
set_tests_properties(Guest.Starts PROPERTIES FIXTURES_SETUP guest)
set_tests_properties(Guest.Stops PROPERTIES FIXTURES_CLEANUP guest)

file(GLOB guest_sources CONFIGURE_DEPENDS guest/*.cc)
add_executable(guest_tests ${guest_sources})
target_link_libraries(guest_tests PRIVATE test_support PkgConfig::rdma)
# libibverbs' ibv_reg_mr macro mixes two enums.
target_compile_options(guest_tests PRIVATE -Wno-deprecated-enum-enum-conversion)
add_dependencies(guest_tests early_thread)
set_target_properties(guest_tests PROPERTIES CROSSCOMPILING_EMULATOR "${guest};run")
function(discover_guest_tests label filter)
  gtest_discover_tests(guest_tests TEST_FILTER ${filter} NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST
                       DISCOVERY_TIMEOUT 30 PROPERTIES LABELS ${label} FIXTURES_REQUIRED guest
                       RESOURCE_LOCK guest TIMEOUT 900)
endfunction()
discover_guest_tests(guest -Gpu*)
discover_guest_tests(gpudirect Gpu*)
