# Read by llama.cpp's build.

# For splits over processes on loopback.
set(GGML_RPC ON CACHE BOOL "" FORCE)
set(GGML_RPC_RDMA OFF CACHE BOOL "" FORCE)

# The x86 kernels stay as they are, but GCC compiles them with two passes that are off by default.
# Without prefetches, a kernel that streams weights waits for memory a third of the time. GCC's own limits allow none in
# these loops, and its own distance suits a cache, not memory. Scheduling before registers are allocated spares spills.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_C_COMPILER_ID STREQUAL "GNU" AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
    set(ENGINERY_KERNEL_FLAGS
        -fprefetch-loop-arrays
        --param=prefetch-latency=3000
        --param=simultaneous-prefetches=1000
        --param=min-insn-to-prefetch-ratio=1
        --param=prefetch-min-insn-to-mem-ratio=0
        -fschedule-insns
        -fsched-pressure
    )
    cmake_language(DEFER CALL set_source_files_properties
        src/ggml-cpu/arch/x86/quants.c src/ggml-cpu/arch/x86/repack.cpp
        DIRECTORY src PROPERTIES COMPILE_OPTIONS "${ENGINERY_KERNEL_FLAGS}"
    )
endif()
