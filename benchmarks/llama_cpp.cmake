# A quick build of llama.cpp, for tests that time nothing. Most of a usual one goes to reading the same headers again.
function(join_sources)
  file(GLOB core "${CMAKE_SOURCE_DIR}/src/*.cpp")
  set_source_files_properties(${core} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF)
  set_target_properties(llama PROPERTIES UNITY_BUILD_BATCH_SIZE 64)
  set_target_properties(llama-common PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 32)
  target_compile_options(llama PRIVATE -O1)
  target_compile_options(llama-common PRIVATE -O0)
  target_compile_options(cpp-httplib PRIVATE -O0)

  # Their private names clash with others'.
  set(apart src/llama-kv-cache-dsv4.cpp common/chat.cpp common/json.cpp common/jinja/value.cpp)
  list(TRANSFORM apart PREPEND "${CMAKE_SOURCE_DIR}/")
  set_source_files_properties(${apart} TARGET_DIRECTORY llama llama-common PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

cmake_language(DEFER CALL join_sources)
