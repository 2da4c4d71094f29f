# For the shim, and for all that it shares with the broker.
set(no_cxx_runtime -fno-exceptions -fno-rtti -fno-threadsafe-statics -fasynchronous-unwind-tables
                   -U_FORTIFY_SOURCE -U_GLIBCXX_ASSERTIONS)

# Makes the library rdmashim_FOLDER from a folder's sources, but for each main.cc. See folders.cmake.
function(add_folder folder)
  cmake_parse_arguments(PARSE_ARGV 1 row "" "" "USES;ALLOCATION_FREE")
  list(TRANSFORM row_USES REPLACE / _)
  list(TRANSFORM row_USES PREPEND rdmashim_)
  string(REPLACE / _ target rdmashim_${folder})

  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  list(FILTER sources EXCLUDE REGEX "[/_]main\\.cc$")
  if(NOT sources)
    add_library(${target} INTERFACE)
    return()
  endif()
  add_library(${target} STATIC ${sources})
  target_link_libraries(${target} PUBLIC ${row_USES} static_abseil nlohmann_json::nlohmann_json)

  # Most of a file's compile time goes on library headers, so a folder is compiled as one unit.
  # CMake leaves out the files that have options of their own, and so the shim links only those.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${RDMASHIM_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  foreach(name IN LISTS row_ALLOCATION_FREE)
    set_property(SOURCE ${folder}/${name}.cc PROPERTY COMPILE_OPTIONS ${no_cxx_runtime})
  endforeach()
endfunction()
