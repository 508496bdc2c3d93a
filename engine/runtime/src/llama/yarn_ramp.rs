//! Gives gpt-oss the rotary frequencies that it was trained with.
//!
//! YaRN keeps the fast frequencies, stretches the slow ones, and blends those in between along a ramp. ggml rounds both
//! ends of the ramp to whole pairs of features, and gpt-oss does not. ggml's rotation can take a divisor for each
//! frequency, but llama.cpp passes none in this architecture, and no key of a GGUF moves the ends by a fraction. So the
//! divisors are attached to each rotation of a graph just before it runs.

use std::f64::consts::TAU;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Mutex;

use llama_cpp_sys_2 as sys;

/// The place of the divisors among the sources of ggml's rotation.
const DIVISORS_SOURCE: usize = 2;

/// The divisors that a model's graphs have needed so far: one tensor for each device.
#[derive(Default)]
pub struct YarnCorrection {
    tensors: Mutex<Vec<DivisorTensor>>,
}

impl YarnCorrection {
    /// Corrects every graph of the context that is made with these parameters. That context must not outlive `self`.
    pub fn install(&self, parameters: &mut sys::llama_context_params) {
        parameters.cb_eval = Some(attach_divisors);
        parameters.cb_eval_user_data = std::ptr::from_ref(self).cast_mut().cast();
    }

    fn tensor_for(&self, yarn: Yarn, memory: sys::ggml_backend_buffer_type_t) -> *mut sys::ggml_tensor {
        let mut tensors = self.tensors.lock().unwrap();
        if let Some(known) = tensors.iter().find(|known| known.yarn == yarn && known.memory == memory) {
            return known.tensor;
        }
        let new = DivisorTensor::new(yarn, memory);
        let tensor = new.tensor;
        tensors.push(new);
        tensor
    }
}

/// llama.cpp calls this for each node before it computes any, to ask whether the result is wanted. The answer is always
/// no, so that the graph still runs in one piece.
unsafe extern "C" fn attach_divisors(
    node: *mut sys::ggml_tensor,
    _is_query: bool,
    correction: *mut c_void,
) -> bool {
    // SAFETY: llama.cpp passes an allocated node that nothing reads meanwhile, and the pointer that `install` gave it.
    let (node, correction) = unsafe { (&mut *node, &*correction.cast::<YarnCorrection>()) };
    // A graph that is used again has its divisors already.
    if node.op != sys::GGML_OP_ROPE || !node.src[DIVISORS_SOURCE].is_null() {
        return false;
    }
    let yarn = Yarn::from_op_parameters(&node.op_params);
    // SAFETY: An allocated node has a buffer, which lies on the device that computes the node.
    let memory = unsafe { sys::ggml_backend_buffer_get_type(node.buffer) };
    node.src[DIVISORS_SOURCE] = correction.tensor_for(yarn, memory);
    false
}

/// The settings of one of ggml's rotations.
#[derive(Clone, Copy, PartialEq)]
struct Yarn {
    features: i32,
    original_positions: i32,
    base: f32,
    /// The reciprocal of YaRN's factor.
    scale: f32,
    /// The ramp starts at the pair that makes this many turns over the original positions.
    fast_turns: f32,
    /// The ramp ends at the pair that makes this many turns.
    slow_turns: f32,
}

impl Yarn {
    /// The places are those of `ggml_rope_impl`.
    fn from_op_parameters(parameters: &[i32]) -> Self {
        let float = |index: usize| f32::from_bits(parameters[index] as u32);
        Self {
            features: parameters[1],
            original_positions: parameters[4],
            base: float(5),
            scale: float(6),
            fast_turns: float(9),
            slow_turns: float(10),
        }
    }

    /// For each pair, ggml's frequency divided by the right one.
    fn divisors(self) -> Vec<f32> {
        let rounded = self.rounded_ramp();
        let exact = self.exact_ramp();
        let divisor = |pair: i32| (self.stretch(pair, rounded) / self.stretch(pair, exact)) as f32;
        (0..self.features / 2).map(divisor).collect()
    }

    fn rounded_ramp(self) -> [f64; 2] {
        let Self { features, original_positions, base, fast_turns, slow_turns, .. } = self;
        let mut ends = [0.0; 2];
        // SAFETY: The call writes two numbers.
        unsafe {
            sys::ggml_rope_yarn_corr_dims(
                features,
                original_positions,
                base,
                fast_turns,
                slow_turns,
                ends.as_mut_ptr(),
            );
        }
        ends.map(f64::from)
    }

    fn exact_ramp(self) -> [f64; 2] {
        let features = f64::from(self.features);
        let pair_with_turns = |turns: f32| {
            let wavelength = f64::from(self.original_positions) / f64::from(turns);
            features / 2.0 * (wavelength / TAU).log(self.base.into())
        };
        [pair_with_turns(self.fast_turns).max(0.0), pair_with_turns(self.slow_turns).min(features - 1.0)]
    }

    /// What YaRN multiplies a pair's frequency by, on a ramp with these ends.
    fn stretch(self, pair: i32, [start, end]: [f64; 2]) -> f64 {
        let progress = ((f64::from(pair) - start) / (end - start).max(0.001)).clamp(0.0, 1.0);
        1.0 - progress + progress * f64::from(self.scale)
    }
}

/// The divisors for some settings, in one kind of memory.
struct DivisorTensor {
    yarn: Yarn,
    memory: sys::ggml_backend_buffer_type_t,
    tensor: *mut sys::ggml_tensor,
    /// This holds the tensor's header, and `buffer` its values.
    context: *mut sys::ggml_context,
    buffer: sys::ggml_backend_buffer_t,
}

impl DivisorTensor {
    fn new(yarn: Yarn, memory: sys::ggml_backend_buffer_type_t) -> Self {
        let divisors = yarn.divisors();
        // SAFETY: The context has room for one tensor, whose buffer is checked before it gets as many values as it holds.
        unsafe {
            let mem_size = sys::ggml_tensor_overhead();
            let context =
                sys::ggml_init(sys::ggml_init_params { mem_size, mem_buffer: null_mut(), no_alloc: true });
            let tensor = sys::ggml_new_tensor_1d(context, sys::GGML_TYPE_F32, divisors.len() as i64);
            let buffer = sys::ggml_backend_alloc_ctx_tensors_from_buft(context, memory);
            // The callback cannot fail a step, and without the divisors the step would compute another model.
            assert!(!buffer.is_null(), "there is no memory for the rotary frequencies");
            sys::ggml_backend_tensor_set(tensor, divisors.as_ptr().cast(), 0, size_of_val(&divisors[..]));
            Self { yarn, memory, tensor, context, buffer }
        }
    }
}

impl Drop for DivisorTensor {
    fn drop(&mut self) {
        // SAFETY: This is the only owner, and the contexts whose graphs point to the tensor are gone.
        unsafe {
            sys::ggml_backend_buffer_free(self.buffer);
            sys::ggml_free(self.context);
        }
    }
}
