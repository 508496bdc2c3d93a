//! The devices that hold a model, and how it is split over them.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null, null_mut};

use enginery_model::Problem;
use enginery_model::header::gguf::EXPERTS_SUFFIX;
use llama_cpp_sys_2 as sys;

use super::ffi::string_from_c;
use super::library::init;

/// ggml can split a model over at most this many devices.
pub const MAX_RANKS: usize = 16;

/// How a model is split over several devices.
#[derive(Debug, Clone, PartialEq)]
pub enum DeviceSplit {
    /// Each matrix is split, as evenly as its heads and blocks allow.
    Tensor,
    /// Each device gets this many whole layers.
    Layers(Vec<usize>),
}

/// The devices to load a model on. The default has none, which means this process's own CPU.
#[derive(Clone, Default)]
pub struct Devices {
    devices: Vec<sys::ggml_backend_dev_t>,
    split: Option<DeviceSplit>,
    /// The experts of this many of the first layers stay in main memory, where the CPU runs them.
    host_expert_layers: usize,
    loads_prediction_layer: bool,
}

// SAFETY: ggml never frees or changes a device.
unsafe impl Send for Devices {}
// SAFETY: Devices are never changed, so threads can share them.
unsafe impl Sync for Devices {}

#[derive(Clone, Copy)]
pub struct Gpu(sys::ggml_backend_dev_t);

/// The GPUs that this build has a backend for.
pub fn gpus() -> Vec<Gpu> {
    init();
    let mut gpus = Vec::new();
    // SAFETY: Each index is below ggml's count of devices, so each device is valid.
    unsafe {
        for index in 0..sys::ggml_backend_dev_count() {
            let device = sys::ggml_backend_dev_get(index);
            let kind = sys::ggml_backend_dev_type(device);
            if kind == sys::GGML_BACKEND_DEVICE_TYPE_GPU || kind == sys::GGML_BACKEND_DEVICE_TYPE_IGPU {
                gpus.push(Gpu(device));
            }
        }
    }
    gpus
}

impl Gpu {
    /// The name of the GPU's backend: `cuda`, `metal`, `vulkan` or `rocm`.
    pub fn backend(self) -> String {
        // SAFETY: Every device has a backend, whose name is a static string.
        let name =
            unsafe { string_from_c(sys::ggml_backend_reg_name(sys::ggml_backend_dev_backend_reg(self.0))) };
        if name == "MTL" { "metal".into() } else { name.to_lowercase() }
    }

    pub fn name(self) -> String {
        // SAFETY: The string lives as long as the device.
        unsafe { string_from_c(sys::ggml_backend_dev_description(self.0)) }
    }

    /// The GPU's total memory in bytes. The query itself allocates some GPU memory, which stays allocated for as long
    /// as this process lives.
    pub fn memory(self) -> u64 {
        let (mut free, mut total) = (0, 0);
        // SAFETY: Both numbers outlive the call.
        unsafe { sys::ggml_backend_dev_memory(self.0, &mut free, &mut total) };
        total as u64
    }
}

/// A function of ggml's RPC backend. It is looked up, so that a build without that backend still links.
fn rpc_function(name: &CStr) -> Option<*mut c_void> {
    init();
    // SAFETY: The name is a C string.
    let backend = unsafe { sys::ggml_backend_reg_by_name(c"RPC".as_ptr()) };
    if backend.is_null() {
        return None;
    }
    // SAFETY: The name is a C string, and the backend is not null.
    let function = unsafe { sys::ggml_backend_reg_get_proc_address(backend, name.as_ptr()) };
    if function.is_null() { None } else { Some(function) }
}

/// Whether this build can split a model over processes.
pub fn supports_ranks() -> bool {
    rpc_function(c"ggml_backend_rpc_add_server").is_some()
}

/// ggml's RPC has no authentication, so its address is always on loopback.
fn endpoint(port: u16) -> CString {
    CString::new(format!("127.0.0.1:{port}")).expect("it has no NUL")
}

/// Serves this process's CPU as a device to one RPC client at a time. It returns only if that fails.
pub fn serve_rank(port: u16, threads: usize) {
    type Serve =
        unsafe extern "C" fn(*const c_char, *const c_char, usize, usize, *mut sys::ggml_backend_dev_t);
    let Some(serve) = rpc_function(c"ggml_backend_rpc_start_server") else { return };
    // SAFETY: The function has this type in ggml-rpc.h, and its arguments outlive the call.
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
    /// A `split` is needed only for more than one GPU.
    pub fn gpus(gpus: &[Gpu], split: Option<DeviceSplit>) -> Self {
        Self { devices: gpus.iter().map(|gpu| gpu.0).collect(), split, ..Self::default() }
    }

    /// Connects to the processes that run [`serve_rank`] on these ports.
    pub fn ranks(ports: &[u16], split: DeviceSplit) -> Result<Self, Problem> {
        type Add = unsafe extern "C" fn(*const c_char) -> sys::ggml_backend_reg_t;
        let connect = |port: &u16| {
            let add = rpc_function(c"ggml_backend_rpc_add_server")?;
            // SAFETY: The function has this type in ggml-rpc.h, and a backend that it gives has a device.
            unsafe {
                let backend = std::mem::transmute::<*mut c_void, Add>(add)(endpoint(*port).as_ptr());
                (!backend.is_null()).then(|| sys::ggml_backend_reg_dev_get(backend, 0))
            }
        };
        let devices: Option<Vec<_>> = ports.iter().map(connect).collect();
        let devices =
            devices.ok_or_else(|| Problem::new("a rank cannot be reached", "check the free memory"))?;
        Ok(Self { devices, split: Some(split), ..Self::default() })
    }

    pub fn with_host_experts(self, layers: usize) -> Self {
        Self { host_expert_layers: layers, ..self }
    }

    /// Whether the devices also get the model's prediction layer, which llama.cpp otherwise skips.
    pub fn with_prediction_layer(self, loads_prediction_layer: bool) -> Self {
        Self { loads_prediction_layer, ..self }
    }

    pub(super) fn loads_prediction_layer(&self) -> bool {
        self.loads_prediction_layer
    }

    /// A regular expression for the names of the tensors that stay in main memory.
    fn host_tensors(&self) -> CString {
        let layers: Vec<String> = (0..self.host_expert_layers).map(|layer| layer.to_string()).collect();
        CString::new(format!(r"^blk\.({})\..*{EXPERTS_SUFFIX}", layers.join("|"))).expect("it has no NUL")
    }

    /// The first of these devices if it is a GPU, or else the CPU. A draft model is loaded there.
    pub fn first_gpu(&self) -> Self {
        match self.devices.first() {
            Some(first) if gpus().iter().any(|gpu| gpu.0 == *first) => {
                Self { devices: vec![*first], ..Self::default() }
            }
            _ => Self::default(),
        }
    }

    /// Whether the model runs anywhere but on this process's CPU.
    pub(super) fn is_offloaded(&self) -> bool {
        !self.devices.is_empty()
    }

    pub(super) fn splits_tensors(&self) -> bool {
        self.split == Some(DeviceSplit::Tensor)
    }

    /// The proportions in which llama.cpp divides the model among the devices.
    fn proportions(&self) -> [f32; MAX_RANKS] {
        let mut proportions = [0.0; MAX_RANKS];
        if let Some(DeviceSplit::Layers(layer_counts)) = &self.split {
            for (proportion, count) in proportions.iter_mut().zip(layer_counts) {
                *proportion = *count as f32;
            }
            // llama.cpp counts the output head as one more layer, which goes to the last device. Each border between
            // devices moves back by half a layer, so that a rounding error cannot put a layer on the wrong device.
            proportions[0] -= 0.5;
            proportions[layer_counts.len() - 1] += 1.5;
        } else {
            proportions[..self.devices.len()].fill(1.0);
        }
        proportions
    }

    /// Calls `load` with parameters that select these devices. Their pointers are valid only during the call.
    pub(super) fn with_model_parameters<T>(&self, load: impl FnOnce(sys::llama_model_params) -> T) -> T {
        let mut null_terminated_devices = [&self.devices[..], &[null_mut()]].concat();
        let proportions = self.proportions();
        // SAFETY: The call takes no pointers.
        let mut parameters = unsafe { sys::llama_model_default_params() };
        parameters.split_mode =
            if self.splits_tensors() { sys::LLAMA_SPLIT_MODE_TENSOR } else { sys::LLAMA_SPLIT_MODE_LAYER };
        // For llama.cpp, -1 means all layers.
        parameters.n_gpu_layers = if self.is_offloaded() { -1 } else { 0 };
        parameters.devices = null_terminated_devices.as_mut_ptr();
        parameters.tensor_split = proportions.as_ptr();
        parameters.load_mtp = self.loads_prediction_layer;
        let host_tensors = self.host_tensors();
        // SAFETY: The call takes no pointers.
        let main_memory = unsafe { sys::ggml_backend_cpu_buffer_type() };
        let null_terminated_overrides = [
            sys::llama_model_tensor_buft_override { pattern: host_tensors.as_ptr(), buft: main_memory },
            sys::llama_model_tensor_buft_override { pattern: null(), buft: null_mut() },
        ];
        if self.host_expert_layers > 0 {
            parameters.tensor_buft_overrides = null_terminated_overrides.as_ptr();
        }
        load(parameters)
    }
}
