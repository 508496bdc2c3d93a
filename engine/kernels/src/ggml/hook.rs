//! The Rust side of hook.cpp.

use std::ffi::{c_int, c_void};

use llama_cpp_sys_2 as sys;

use crate::threads::Thread;

/// This is `enginery_callbacks` in hook.cpp.
#[repr(C)]
pub struct Callbacks {
    pub takes_weights: unsafe extern "C" fn(&sys::ggml_tensor) -> bool,
    pub packed_size: unsafe extern "C" fn(&sys::ggml_tensor) -> usize,
    pub pack: unsafe extern "C" fn(&mut sys::ggml_tensor, *const u8, usize, usize),
    pub plan: unsafe extern "C" fn(&sys::ggml_tensor, c_int, &mut usize) -> bool,
    pub compute: unsafe extern "C" fn(&sys::ggml_tensor, c_int, c_int, *mut u8, *mut c_void) -> bool,
    pub prepare_memory: unsafe extern "C" fn(*mut u8, usize),
}

unsafe extern "C" {
    pub fn enginery_install(callbacks: Callbacks) -> bool;
    fn enginery_synchronize(pool: *mut c_void, thread: c_int);
    fn enginery_take_next(pool: *mut c_void) -> c_int;
}

/// One of ggml's threads, within one op. It may synchronize only once there.
pub struct GgmlThread {
    pub index: c_int,
    pub count: c_int,
    pub pool: *mut c_void,
}

impl Thread for GgmlThread {
    fn index(&self) -> usize {
        self.index as usize
    }

    fn count(&self) -> usize {
        self.count as usize
    }

    fn synchronize(&self) {
        // SAFETY: The pool is the one that runs this op.
        unsafe { enginery_synchronize(self.pool, self.index) }
    }

    fn take_next(&self) -> usize {
        // SAFETY: The pool is the one that runs this op.
        unsafe { enginery_take_next(self.pool) as usize }
    }
}
