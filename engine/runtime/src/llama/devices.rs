//! The devices that a model lies on, and how it is split over them.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null, null_mut};

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::{init, owned};

/// ggml's limit.
pub const MAX_RANKS: usize = 16;

#[derive(Debug, Clone, PartialEq)]
pub enum Cut {
    /// Each matrix is split, as evenly as its heads and blocks allow.
    Tensor,
    /// So many layers for each device.
    Layers(Vec<usize>),
}

/// By default, this process's own CPU.
#[derive(Clone, Default)]
pub struct Devices {
    all: Vec<sys::ggml_backend_dev_t>,
    cut: Option<Cut>,
}

// SAFETY: ggml never frees or changes a device.
unsafe impl Send for Devices {}
// SAFETY: as above.
unsafe impl Sync for Devices {}

#[derive(Clone, Copy)]
pub struct Gpu(sys::ggml_backend_dev_t);

/// Those that this build has a backend for.
pub fn gpus() -> Vec<Gpu> {
    init();
    // SAFETY: each index is in range.
    let all = unsafe { (0..sys::ggml_backend_dev_count()).map(|index| sys::ggml_backend_dev_get(index)) };
    // SAFETY: the device is ggml's.
    let kind = |device: &sys::ggml_backend_dev_t| unsafe { sys::ggml_backend_dev_type(*device) };
    all.filter(|device| {
        [sys::GGML_BACKEND_DEVICE_TYPE_GPU, sys::GGML_BACKEND_DEVICE_TYPE_IGPU].contains(&kind(device))
    })
    .map(Gpu)
    .collect()
}

impl Gpu {
    /// `cuda`, `metal`, `vulkan` or `rocm`.
    pub fn backend(self) -> String {
        // SAFETY: every device has a backend, whose name is a static string.
        let name = unsafe { owned(sys::ggml_backend_reg_name(sys::ggml_backend_dev_backend_reg(self.0))) };
        if name == "MTL" { "metal".into() } else { name.to_lowercase() }
    }

    pub fn name(self) -> String {
        // SAFETY: the string lives as long as the device.
        unsafe { owned(sys::ggml_backend_dev_description(self.0)) }
    }

    /// Asking takes some of it for as long as this process lives.
    pub fn memory(self) -> u64 {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both outlive the call.
        unsafe { sys::ggml_backend_dev_memory(self.0, &mut free, &mut total) };
        total as u64
    }
}

/// A function of ggml's RPC backend. It is looked up, so that a build without that backend still links.
fn rpc(name: &CStr) -> Option<*mut c_void> {
    init();
    // SAFETY: both names are C strings, and the backend is not null.
    let found = unsafe {
        let backend =
            Some(sys::ggml_backend_reg_by_name(c"RPC".as_ptr())).filter(|backend| !backend.is_null())?;
        sys::ggml_backend_reg_get_proc_address(backend, name.as_ptr())
    };
    (!found.is_null()).then_some(found)
}

/// Whether this build can split a model over processes.
pub fn has_ranks() -> bool {
    rpc(c"ggml_backend_rpc_add_server").is_some()
}

/// RPC checks no key, so nothing but loopback is ever used.
fn endpoint(port: u16) -> CString {
    CString::new(format!("127.0.0.1:{port}")).expect("it has no NUL")
}

/// Lends this process's CPU to one client at a time. Returns only if that fails.
pub fn serve_rank(port: u16, threads: usize) {
    type Serve =
        unsafe extern "C" fn(*const c_char, *const c_char, usize, usize, *mut sys::ggml_backend_dev_t);
    let Some(serve) = rpc(c"ggml_backend_rpc_start_server") else { return };
    // SAFETY: the function has this type in ggml-rpc.h, and its arguments outlive the call.
    unsafe {
        let mut device = sys::ggml_backend_dev_by_type(sys::GGML_BACKEND_DEVICE_TYPE_CPU);
        std::mem::transmute::<*mut c_void, Serve>(serve)(
            endpoint(port).as_ptr(),
            null(),
            threads,
            1,
            &mut device,
        );
    }
}

impl Devices {
    /// `cut` is for more than one.
    pub fn gpus(gpus: &[Gpu], cut: Option<Cut>) -> Self {
        Self { all: gpus.iter().map(|gpu| gpu.0).collect(), cut }
    }

    /// Processes that run [`serve_rank`] on these ports.
    pub fn ranks(ports: &[u16], cut: Cut) -> Result<Self, Problem> {
        type Add = unsafe extern "C" fn(*const c_char) -> sys::ggml_backend_reg_t;
        let device = |port: &u16| {
            let add = rpc(c"ggml_backend_rpc_add_server")?;
            // SAFETY: the function has this type in ggml-rpc.h, and a backend that it gives has a device.
            unsafe {
                let backend = std::mem::transmute::<*mut c_void, Add>(add)(endpoint(*port).as_ptr());
                (!backend.is_null()).then(|| sys::ggml_backend_reg_dev_get(backend, 0))
            }
        };
        let all = ports.iter().map(device).collect::<Option<_>>();
        let all = all.ok_or_else(|| Problem::new("a rank cannot be reached", "check the free memory"))?;
        Ok(Self { all, cut: Some(cut) })
    }

    /// For a small model beside the one that they hold.
    pub fn first_gpu(&self) -> Self {
        let is_gpu = |device: &sys::ggml_backend_dev_t| gpus().iter().any(|gpu| gpu.0 == *device);
        Self { all: self.all.iter().copied().take(1).filter(is_gpu).collect(), cut: None }
    }

    pub(super) fn are_apart(&self) -> bool {
        !self.all.is_empty()
    }

    pub(super) fn splits_tensors(&self) -> bool {
        self.cut == Some(Cut::Tensor)
    }

    /// Calls `load` with parameters that point to these devices.
    pub(super) fn place<T>(&self, load: impl FnOnce(sys::llama_model_params) -> T) -> T {
        // SAFETY: takes no pointers.
        let mut parameters = unsafe { sys::llama_model_default_params() };
        let (mut list, mut shares) = ([&self.all[..], &[null_mut()]].concat(), [0.0; MAX_RANKS]);
        match &self.cut {
            Some(Cut::Layers(counts)) => {
                // The head counts as one more layer. Each border lies between two layers, where rounding cannot move it.
                shares.iter_mut().zip(counts).for_each(|(share, count)| *share = *count as f32);
                shares[0] -= 0.5;
                shares[counts.len() - 1] += 1.5;
            }
            _ => shares[..self.all.len()].fill(1.0),
        }
        parameters.split_mode =
            if self.splits_tensors() { sys::LLAMA_SPLIT_MODE_TENSOR } else { sys::LLAMA_SPLIT_MODE_LAYER };
        parameters.n_gpu_layers = if self.all.is_empty() { 0 } else { -1 };
        (parameters.devices, parameters.tensor_split) = (list.as_mut_ptr(), shares.as_ptr());
        load(parameters)
    }
}
