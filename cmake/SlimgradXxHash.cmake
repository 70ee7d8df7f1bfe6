# Links the target slimgrad to xxHash: the system's library, which apt and dnf depend on, or else a download.

# With conda's compiler, CMake doesn't look in the system's folders by itself.
find_library(SLIMGRAD_XXHASH_LIBRARY NAMES libxxhash.so.0 xxhash
  PATHS /usr/lib/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu /usr/lib64)
set(_xxh3 XXH3_64bits_withSeed)
if(SLIMGRAD_XXHASH_LIBRARY)
  target_link_libraries(slimgrad PRIVATE "${SLIMGRAD_XXHASH_LIBRARY}")
  # The x86 entry point that chooses among SSE2, AVX2 and AVX-512 is three times as fast, and not in every build.
  include(CheckLibraryExists)
  check_library_exists("${SLIMGRAD_XXHASH_LIBRARY}" ${_xxh3}_dispatch "" SLIMGRAD_XXHASH_DISPATCHES)
  if(SLIMGRAD_XXHASH_DISPATCHES)
    string(APPEND _xxh3 _dispatch)
  endif()
else()
  include(FetchContent)
  FetchContent_Declare(xxhash URL https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.3.tar.gz
    URL_HASH SHA256=aae608dfe8213dfd05d909a57718ef82f30722c392344583d3f39050c7f29a80)
  FetchContent_MakeAvailable(xxhash)
  target_sources(slimgrad PRIVATE "${xxhash_SOURCE_DIR}/xxhash.c")
  set_source_files_properties("${xxhash_SOURCE_DIR}/xxhash.c" PROPERTIES LANGUAGE CXX SKIP_UNITY_BUILD_INCLUSION ON)
endif()
target_compile_definitions(slimgrad PRIVATE SLIMGRAD_XXH3=${_xxh3})
