find_package(GTest REQUIRED)
find_package(MPI COMPONENTS C)
pkg_check_modules(rdma REQUIRED IMPORTED_TARGET libibverbs librdmacm)
pkg_check_modules(mlx5 REQUIRED IMPORTED_TARGET libmlx5)
include(GoogleTest)

# Tests wait for the kernel, not for their own code.
add_compile_options(-O0)

add_library(sysfs_tree STATIC support/sysfs_tree.cc)
target_link_libraries(sysfs_tree PUBLIC rdmashim_broker)

add_library(test_support STATIC support/launch.cc)
target_compile_definitions(test_support PRIVATE RDMASHIM_BINARY_DIR="${PROJECT_BINARY_DIR}"
                           RDMASHIM_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_support PUBLIC rdmashim_cli rdmashim_oci sysfs_tree GTest::gmock_main)
add_dependencies(test_support rdmashim rdmashim-runtime)

# A folder's tests compile as one unit, which takes a minute. Work on a few can leave the rest out.
set(RDMASHIM_TEST_FILES "." CACHE STRING "Build only the *_test.cc files that match this expression")
function(list_tests folder result)
  file(GLOB all CONFIGURE_DEPENDS ${folder}/*.cc)
  set(left_out ${all})
  list(FILTER left_out INCLUDE REGEX "_test\\.cc$")
  list(FILTER left_out EXCLUDE REGEX "/[^/]*(${RDMASHIM_TEST_FILES})[^/]*$")
  list(REMOVE_ITEM all ${left_out})
  set(${result} ${all} PARENT_SCOPE)
endfunction()

list_tests(unit unit_sources)
add_executable(unit_tests ${unit_sources})
target_link_libraries(unit_tests PRIVATE test_support)
set_target_properties(unit_tests PROPERTIES UNITY_BUILD ${RDMASHIM_UNITY} UNITY_BUILD_BATCH_SIZE 0)
gtest_discover_tests(unit_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES LABELS unit)

if(RDMASHIM_SANITIZE)
  foreach(broker rdmashim rdmashim-runtime)
    target_sources(${broker} PRIVATE support/sanitizer_options.cc)
    target_link_options(${broker} PRIVATE -Wl,--wrap=syscall -Wl,--wrap=clone)
  endforeach()
  if(RDMASHIM_SANITIZE MATCHES fuzzer)
    add_executable(fuzz fuzz/fuzz.cc)
    target_link_libraries(fuzz PRIVATE shim_client rdmashim_cli rdmashim_oci -fsanitize=fuzzer)
    add_executable(agent_fuzz fuzz/agent_fuzz.cc)
    target_link_libraries(agent_fuzz PRIVATE rdmashim_agent_link rdmashim_agent_peering
                          -fsanitize=fuzzer)
  endif()
  return()
endif()
add_dependencies(test_support shim)

# Only for the linter: it is linked in a build with sanitizers.
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL fuzz/fuzz.cc fuzz/agent_fuzz.cc
            support/sanitizer_options.cc)

# Without MPI the rest still builds, and the test that runs this program fails.
if(MPI_C_FOUND)
  add_executable(mpi_allreduce programs/mpi_allreduce.cc)
  target_compile_definitions(mpi_allreduce PRIVATE OMPI_SKIP_MPICXX)
  target_link_libraries(mpi_allreduce PRIVATE MPI::MPI_C)
endif()
add_executable(crowd programs/crowd.cc)
target_link_libraries(crowd PRIVATE shim_client)
add_executable(qp_puppet programs/qp_puppet.cc)
target_link_libraries(qp_puppet PRIVATE PkgConfig::rdma -Wl,--as-needed)
add_executable(nccl_ring programs/nccl_ring.cc)
add_executable(table_rows programs/table_rows.cc)
target_link_libraries(table_rows PRIVATE rdmashim_verbs)
add_executable(quirks programs/quirks.cc)
target_link_libraries(quirks PRIVATE static_seccomp)
add_executable(starter programs/starter.cc)
add_executable(starter_with_go_note programs/starter.cc)
target_compile_definitions(starter_with_go_note PRIVATE WITH_GO_NOTE)
add_dependencies(unit_tests crowd quirks starter starter_with_go_note)
foreach(name escapee escapee_static)
  add_executable(${name} programs/escapee.cc)
  target_link_libraries(${name} PRIVATE rdmashim_base -Wl,--as-needed)
endforeach()
target_link_options(escapee_static PRIVATE -static-pie)
set_target_properties(escapee_static PROPERTIES SKIP_BUILD_RPATH ON)
# Without Slurm's and PAM's headers the rest still builds, and the tests that run this program fail.
add_executable(standin_slurm EXCLUDE_FROM_ALL programs/standin_slurm.cc)
target_link_libraries(standin_slurm PRIVATE pam ${CMAKE_DL_LIBS})
set_target_properties(standin_slurm PROPERTIES ENABLE_EXPORTS ON CXX_VISIBILITY_PRESET default)
add_library(standin_pyxis MODULE EXCLUDE_FROM_ALL programs/standin_pyxis.cc)
if(spank_headers)
  target_include_directories(standin_pyxis SYSTEM PRIVATE ${spank_headers})
endif()
set_target_properties(standin_pyxis PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET default)
add_library(deep_plugin MODULE programs/deep_plugin.cc)
add_library(early_thread MODULE programs/early_thread.cc)
add_library(steady_rping MODULE programs/steady_rping.cc)
add_library(steady_perftest MODULE programs/steady_perftest.cc)
add_library(seed_fault MODULE programs/seed_fault.cc)
add_dependencies(test_support steady_perftest steady_rping seed_fault)
add_library(standin_libcuda MODULE programs/standin_libcuda.cc)
set_target_properties(standin_libcuda PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin_libcuda)

# One program, built as others build theirs.
foreach(kind plain asan own_runtime)
  add_executable(bystander_${kind} programs/bystander.cc)
  target_link_libraries(bystander_${kind} PRIVATE PkgConfig::rdma static_abseil)
endforeach()
target_compile_options(bystander_asan PRIVATE -fsanitize=address)
target_link_options(bystander_asan PRIVATE -fsanitize=address)
target_link_options(bystander_own_runtime PRIVATE -static-libstdc++ -static-libgcc -rdynamic)

# Tests with the label `soak` run only in ./dev soak.
set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(python /usr/bin/python3 -B)
add_test(NAME CPython.SuitesPassAllThatTheyPassNatively
         COMMAND ${python} ${here}/suites/cpython.py $<TARGET_FILE:shim>)
add_test(NAME Bench.Parts COMMAND ${python} ${here}/bench/test_perftest.py $<TARGET_FILE:rdmashim> Parts)
add_test(NAME Bench.Gate COMMAND ${python} ${here}/bench/test_perftest.py $<TARGET_FILE:rdmashim> Gate)
set(setup_test ${python} ${here}/bench/test_setup.py ${PROJECT_BINARY_DIR})
add_test(NAME Bench.SetupReports COMMAND ${setup_test} Reports)
add_test(NAME Bench.RanksOverlap COMMAND ${setup_test} InGuest)
set_tests_properties(CPython.SuitesPassAllThatTheyPassNatively Bench.Gate PROPERTIES LABELS soak
                     RUN_SERIAL ON)
add_test(NAME FailureRates.AreCompared COMMAND ${python} ${here}/suites/test_failure_rates.py)
add_test(NAME Tables.HaveAllThatTheUapiHeadersHave
         COMMAND ${python} ${here}/tools/compare_uapi.py $<TARGET_FILE:table_rows> /usr/include)
add_test(NAME Tables.HaveAllThatTheNewestKernelHas
         COMMAND ${python} ${here}/tools/compare_uapi.py $<TARGET_FILE:table_rows> newest)
set_tests_properties(Tables.HaveAllThatTheNewestKernelHas PROPERTIES LABELS soak)
if(TARGET rdmashim-agent)
  add_test(NAME Admission.NoClientStallsAnother
           COMMAND ${python} ${here}/agent/test_admission_server.py $<TARGET_FILE:rdmashim-agent>)
endif()
add_test(NAME Dev.NamesEachSystemsPackages COMMAND ${python} ${here}/tools/test_dev.py)
add_test(NAME Layout.IsChecked COMMAND ${python} ${here}/tools/test_check_layout.py)
add_test(NAME LockOrder.IsChecked
         COMMAND ${python} ${here}/tools/test_lock_order.py ${CMAKE_CXX_COMPILER})

# One pool of guests serves all the rest. If it does not start, CTest reports each of them as failed.
set(guest ${python} ${here}/vm/guest.py --state ${PROJECT_BINARY_DIR}/guest)
add_test(NAME Guest.Starts COMMAND ${guest} start)
add_test(NAME Guest.Stops COMMAND ${guest} stop)
# Before any guest looks for it, as a guest keeps what it has seen of the host's files.
add_test(NAME Package.Builds COMMAND sh -c "rm -rf package && exec \"$0\" -B package"
         ${CMAKE_CPACK_COMMAND} WORKING_DIRECTORY ${PROJECT_BINARY_DIR})
add_test(NAME Package.HasTrueDependencies
         COMMAND ${python} ${here}/package/test_dependencies.py ${PROJECT_BINARY_DIR}/package)
set_tests_properties(Guest.Starts PROPERTIES FIXTURES_SETUP guest)
set_tests_properties(Package.Builds PROPERTIES FIXTURES_SETUP "guest;package")
set_tests_properties(Package.HasTrueDependencies PROPERTIES FIXTURES_REQUIRED package)
set_tests_properties(Guest.Stops PROPERTIES FIXTURES_CLEANUP guest)
add_test(NAME Siw.Builds COMMAND ${python} ${here}/vm/siw.py ${PROJECT_BINARY_DIR}/siw.ko)
set_tests_properties(Siw.Builds PROPERTIES LABELS soak FIXTURES_SETUP siw)

# A command that runs as root in a guest.
function(add_guest_test)
  cmake_parse_arguments(PARSE_ARGV 0 test "" "NAME;LABEL;FIXTURE" COMMAND)
  add_test(NAME ${test_NAME} COMMAND ${guest} --cores 1 run ${test_COMMAND})
  set_property(TEST ${test_NAME} PROPERTY LABELS ${test_LABEL})
  set_property(TEST ${test_NAME} PROPERTY FIXTURES_REQUIRED guest ${test_FIXTURE})
endfunction()
add_guest_test(NAME Tutorial.DoesAsItsPageSays LABEL guest
               COMMAND ${python} ${here}/suites/tutorial.py ${PROJECT_BINARY_DIR})
add_guest_test(NAME Demo.TransfersIsRefusedAndIsCut LABEL guest
               COMMAND ${PROJECT_SOURCE_DIR}/examples/demo.sh $<TARGET_FILE:shim>)
if(TARGET packaged_agent)
  add_guest_test(NAME Link.CarriesCallsBetweenHoldersOfTheKey LABEL guest
                 COMMAND $<TARGET_FILE:link_tests> --gtest_brief=1 --gtest_filter=Link.*)
  add_guest_test(NAME Agent.ServesOnlyWhereAndWhomItIsTold LABEL guest
                 COMMAND ${python} ${here}/agent/test_serve.py ${PROJECT_BINARY_DIR})
  add_guest_test(NAME AllNodes.ReachesEachNodeAsItsCallerMay LABEL guest
                 COMMAND ${python} ${here}/agent/test_all_nodes.py ${PROJECT_BINARY_DIR})
endif()
if(TARGET rdmashim-agent)
  add_guest_test(NAME AllNodes.TakesOnlyWhatTheApiServerAllowed LABEL guest
                 COMMAND ${python} ${here}/agent/test_commands_server.py ${PROJECT_BINARY_DIR})
endif()
add_subdirectory(released)

list_tests(guest guest_sources)
add_executable(guest_tests ${guest_sources})
target_link_libraries(guest_tests PRIVATE test_support PkgConfig::rdma PkgConfig::mlx5)
# libibverbs' ibv_reg_mr macro mixes two enums.
target_compile_options(guest_tests PRIVATE -Wno-deprecated-enum-enum-conversion)
add_dependencies(guest_tests deep_plugin early_thread escapee escapee_static qp_puppet standin_libcuda
                 starter)
if(TARGET spank_rdmashim AND TARGET pam_rdmashim)
  add_dependencies(guest_tests standin_slurm spank_rdmashim pam_rdmashim)
endif()
# It loads a plug-in by its RUNPATH.
set_property(TARGET guest_tests PROPERTY BUILD_RPATH $ORIGIN)
set_target_properties(guest_tests PROPERTIES CROSSCOMPILING_EMULATOR "${guest};run"
                      UNITY_BUILD ${RDMASHIM_UNITY} UNITY_BUILD_BATCH_SIZE 0)

function(discover_guest_tests label cores filter)
  gtest_discover_tests(guest_tests TEST_FILTER ${filter} NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST
                       DISCOVERY_TIMEOUT 30 PROPERTIES LABELS ${label} FIXTURES_REQUIRED guest
                       ENVIRONMENT RDMASHIM_VM_CORES=${cores} ${ARGN})
endfunction()
# These race threads against each other, so each has the two-core guest and the host to itself.
set(races *Races.*)
# Root has no other way through these than any user, so only the soak repeats them as root.
set(in_soak Audit ChangeGuard Cm Commands Concurrency Doorbell EventWait GpuDirect GpuNodes HonestUse
    Invisible Ledger Lifetime LostShim Netlink PathCalls Paths Policy Quota Stock View)
list(TRANSFORM in_soak APPEND .*/Root)
list(APPEND in_soak Perftest.*_Root PingPong.*_Root)
# These are long, and shorter tests cover their features.
list(APPEND in_soak Faults.ASoak* RootQuota.AFullList* RootStock.RdmaCores* View.Perftest*)
list(JOIN in_soak : in_soak)
set(races_in_soak ConcurrencyRaces.*/Root:WindowRaces.*/Root)

discover_guest_tests(guest 1 -Gpu*:Iwarp*:Poller.*:Soak*:Captured*:${races}:${in_soak})
discover_guest_tests(guest 2 ${races}-${races_in_soak} RUN_SERIAL ON)
discover_guest_tests(gpudirect 1 Gpu*-${in_soak})
discover_guest_tests(soak 1 Soak*:${in_soak})
discover_guest_tests(soak 2 ${races_in_soak} RUN_SERIAL ON)
add_guest_test(NAME Iwarp.RunsOnSiw LABEL soak FIXTURE siw
               COMMAND $<TARGET_FILE:guest_tests> --gtest_brief=1 --gtest_filter=Iwarp*)

# The poller acts on gaps of microseconds. In this guest those follow from the instructions that its
# two cores run, and not from the host's load.
add_test(NAME Poller.ServesOnlyBurstsOnASpareCore
         COMMAND ${python} ${here}/vm/guest.py run $<TARGET_FILE:guest_tests> --gtest_filter=Poller.*)
set_tests_properties(Poller.ServesOnlyBurstsOnASpareCore PROPERTIES LABELS guest FIXTURES_REQUIRED guest
                     ENVIRONMENT "RDMASHIM_VM_CPU=-accel tcg -smp 2 -icount shift=0,sleep=off")

# Debian 12's own kernel, 6.1, has an older Landlock and no PROCMAP_QUERY. It gets a guest to itself,
# which has no stand-ins.
set(on_older_kernel Cm.* Escape.Raw* Escape.OpeningANode* HonestUse.* LostShim.* Policy.* Quota.*
    RootHonestUse.* OwnFiles.* Window.* UserWindow.* PingPong.* ConcurrencyRaces.* Ledger.*
    LedgerRaces.* QuotaRaces.* EventWait.*/Nobody)
list(JOIN on_older_kernel : on_older_kernel)
add_test(NAME OlderKernel.RunsTheMainGuardsAndPrograms
         COMMAND ${python} ${here}/vm/guest.py run sh -c "uname -r | grep '^6\\.1\\.' && exec \"$@\"" sh
                 $<TARGET_FILE:guest_tests> --gtest_brief=1
                 --gtest_filter=${on_older_kernel}-Cm.*/Root:Policy.*/Root:Quota.*/Root:*_Root)
set_tests_properties(OlderKernel.RunsTheMainGuardsAndPrograms PROPERTIES LABELS soak RUN_SERIAL ON
                     ENVIRONMENT RDMASHIM_VM_KERNEL=linux-image-amd64/bookworm)

if(DEFINED ENV{RDMASHIM_TEST_TOPOLOGIES})
  discover_guest_tests(guest 1 Captured*)
endif()
