// Registers the kernels as an extra buffer type of ggml's CPU backend, which then offers them every op.
//
// That interface is private to ggml, and in C++. This file only passes its calls on; hook.rs has the other side.

#include <dlfcn.h>

#include "ggml-cpu.h"
#include "traits.h"

extern "C" {
struct enginery_callbacks {
    bool (*takes_weights)(const ggml_tensor * op);
    size_t (*packed_size)(const ggml_tensor * tensor);
    void (*pack)(ggml_tensor * tensor, const void * data, size_t offset, size_t size);
    bool (*plan)(const ggml_tensor * op, int threads, size_t * shared_bytes);
    bool (*compute)(const ggml_tensor * op, int thread, int threads, void * shared, ggml_threadpool * pool);
    void (*prepare_memory)(void * start, size_t size);
};
}

#ifdef CPU_BACKEND_IS_LOADED_LATER
// The base classes are in a library that the program is not linked to.
ggml::cpu::tensor_traits::~tensor_traits() {}
ggml::cpu::extra_buffer_type::~extra_buffer_type() {}

// Looks a function up in that library, which is found by a function that it hands out.
template <typename Function> static Function * cpu_function(const char * symbol) {
    ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    Dl_info library;
    if (!dladdr(ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts"), &library)) {
        return nullptr;
    }
    return (Function *) dlsym(dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD), symbol);
}
#    define CPU_FUNCTION(name, symbol) cpu_function<decltype(name)>(symbol)
#else
#    define CPU_FUNCTION(name, symbol) &name
#endif

namespace {
enginery_callbacks kernels;
ggml_backend_buffer_type packed_buffer;
decltype(ggml_barrier) * barrier;
decltype(ggml_threadpool_chunk_set) * set_counter;
decltype(ggml_threadpool_chunk_add) * add_to_counter;

struct Ops : ggml::cpu::tensor_traits {
    bool work_size(int threads, const ggml_tensor * op, size_t & size) override {
        return kernels.plan(op, threads, &size);
    }

    bool compute_forward(ggml_compute_params * thread, ggml_tensor * op) override {
        return kernels.compute(op, thread->ith, thread->nth, thread->wdata, thread->threadpool);
    }
};

struct Extra : ggml::cpu::extra_buffer_type {
    Ops ops;

    bool supports_op(ggml_backend_dev_t, const ggml_tensor * op) override { return kernels.takes_weights(op); }

    ggml::cpu::tensor_traits * get_tensor_traits(const ggml_tensor *) override { return &ops; }
};

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    if (buffer == nullptr) {
        return nullptr;
    }
    kernels.prepare_memory(ggml_backend_buffer_get_base(buffer), size);
    buffer->buft = type;
    buffer->iface.set_tensor = [](ggml_backend_buffer_t, ggml_tensor * tensor, const void * data, size_t offset,
                                  size_t size) { kernels.pack(tensor, data, offset, size); };
    // These would give the rearranged bytes.
    buffer->iface.get_tensor = nullptr;
    buffer->iface.cpy_tensor = nullptr;
    return buffer;
}
}  // namespace

extern "C" {
bool enginery_install(enginery_callbacks callbacks) {
    auto extra_types = CPU_FUNCTION(ggml_backend_cpu_get_extra_buffer_types, "_Z39ggml_backend_cpu_get_extra_buffer_typesv");
    barrier = CPU_FUNCTION(ggml_barrier, "ggml_barrier");
    set_counter = CPU_FUNCTION(ggml_threadpool_chunk_set, "ggml_threadpool_chunk_set");
    add_to_counter = CPU_FUNCTION(ggml_threadpool_chunk_add, "ggml_threadpool_chunk_add");
    if (!extra_types || !barrier || !set_counter || !add_to_counter) {
        return false;
    }
    kernels = callbacks;
    packed_buffer.iface.get_name = [](ggml_backend_buffer_type_t) { return "CPU_ENGINERY"; };
    packed_buffer.iface.get_alignment = [](ggml_backend_buffer_type_t) -> size_t { return 64; };
    packed_buffer.iface.get_alloc_size = [](ggml_backend_buffer_type_t, const ggml_tensor * tensor) {
        return kernels.packed_size(tensor);
    };
    packed_buffer.iface.alloc_buffer = allocate;
    packed_buffer.device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    packed_buffer.context = static_cast<ggml::cpu::extra_buffer_type *>(new Extra());
    // llama.cpp gives a weight to the first type that takes it.
    extra_types().insert(extra_types().begin(), &packed_buffer);
    return true;
}

void enginery_synchronize(ggml_threadpool * pool, int thread) {
    // ggml has a barrier between two ops, so no thread still counts for an earlier one.
    if (thread == 0) {
        set_counter(pool, 0);
    }
    barrier(pool);
}

int enginery_take_next(ggml_threadpool * pool) {
    return add_to_counter(pool, 1);
}
}
