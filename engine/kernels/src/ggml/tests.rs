//! Runs small graphs through ggml twice: with the weights in the kernels' buffer, and in ggml's own.

use std::ffi::CStr;
use std::ptr::null_mut;

use llama_cpp_sys_2 as sys;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::tensor::Tensor;
use super::weights::Weights;
use crate::{InstructionSet, Setup, install};

const COLUMNS: i64 = 64;
const ROWS: i64 = 40;

unsafe fn packing_buffer_type() -> sys::ggml_backend_buffer_type_t {
    let device = sys::ggml_backend_dev_by_type(sys::GGML_BACKEND_DEVICE_TYPE_CPU);
    let registry = sys::ggml_backend_dev_backend_reg(device);
    let function =
        sys::ggml_backend_reg_get_proc_address(registry, c"ggml_backend_dev_get_extra_bufts".as_ptr());
    let list: unsafe extern "C" fn(sys::ggml_backend_dev_t) -> *mut sys::ggml_backend_buffer_type_t =
        std::mem::transmute(function);
    let first = *list(device);
    assert_eq!(CStr::from_ptr(sys::ggml_backend_buft_name(first)), c"CPU_ENGINERY");
    first
}

/// Makes the operands of a graph, the same in each run.
struct Operands {
    context: *mut sys::ggml_context,
    random: StdRng,
}

impl Operands {
    fn numbers(&mut self, count: i64) -> Vec<f32> {
        (0..count).map(|_| self.random.random_range(-1.0..1.0)).collect()
    }

    unsafe fn floats(&mut self, second: i64, third: i64) -> *mut sys::ggml_tensor {
        let tensor = sys::ggml_new_tensor_3d(self.context, sys::GGML_TYPE_F32, COLUMNS, second, third);
        let numbers = self.numbers(COLUMNS * second * third);
        (*tensor).data.cast::<f32>().copy_from(numbers.as_ptr(), numbers.len());
        tensor
    }

    unsafe fn indexes(&mut self, indexes: &[i32], per_row: i64) -> *mut sys::ggml_tensor {
        let tensor = sys::ggml_new_tensor_2d(
            self.context,
            sys::GGML_TYPE_I32,
            per_row,
            indexes.len() as i64 / per_row,
        );
        (*tensor).data.cast::<i32>().copy_from(indexes.as_ptr(), indexes.len());
        tensor
    }
}

type Graph = unsafe fn(&mut Operands, *mut sys::ggml_tensor) -> *mut sys::ggml_tensor;

/// Returns the graph's result, and whether the weights are packed afterwards.
unsafe fn run(buffer_type: sys::ggml_backend_buffer_type_t, matrices: i64, graph: Graph) -> (Vec<f32>, bool) {
    let new_context = |no_alloc| {
        sys::ggml_init(sys::ggml_init_params { mem_size: 32 << 20, mem_buffer: null_mut(), no_alloc })
    };
    let mut operands = Operands { context: new_context(false), random: StdRng::seed_from_u64(28) };
    let weights_context = new_context(true);
    let weights = sys::ggml_new_tensor_3d(weights_context, sys::GGML_TYPE_Q8_0, COLUMNS, ROWS, matrices);
    let buffer = sys::ggml_backend_alloc_ctx_tensors_from_buft(weights_context, buffer_type);
    let numbers = operands.numbers(COLUMNS * ROWS * matrices);
    let mut bytes = vec![0_u8; sys::ggml_nbytes(weights)];
    let quantize = (*sys::ggml_get_type_traits(sys::GGML_TYPE_Q8_0)).from_float_ref.unwrap();
    quantize(numbers.as_ptr(), bytes.as_mut_ptr().cast(), numbers.len() as i64);
    sys::ggml_backend_tensor_set(weights, bytes.as_ptr().cast(), 0, bytes.len());

    let result = graph(&mut operands, weights);
    let nodes = sys::ggml_new_graph(operands.context);
    sys::ggml_build_forward_expand(nodes, result);
    assert_eq!(sys::ggml_graph_compute_with_ctx(operands.context, nodes, 2), sys::GGML_STATUS_SUCCESS);
    let results =
        std::slice::from_raw_parts((*result).data.cast(), sys::ggml_nelements(result) as usize).to_vec();
    let is_packed = Weights::if_packed(Tensor(&*weights)).is_some();
    sys::ggml_backend_buffer_free(buffer);
    sys::ggml_free(weights_context);
    sys::ggml_free(operands.context);
    (results, is_packed)
}

#[test]
fn ggml_s_graphs_give_its_own_results_with_packed_weights_whatever_they_do_with_them() {
    let Some(instruction_set) = InstructionSet::available().next() else { return };
    assert!(install(Setup { instruction_set, takes_products: true }));
    // SAFETY: Each graph is valid for its number of matrices.
    let cases: [(i64, bool, Graph); 6] = unsafe {
        [
            (1, true, |operands, weights| {
                sys::ggml_mul_mat(operands.context, weights, operands.floats(5, 3))
            }),
            (1, true, |operands, weights| {
                let inputs = sys::ggml_permute(operands.context, operands.floats(5, 3), 0, 2, 1, 3);
                sys::ggml_mul_mat(operands.context, weights, inputs)
            }),
            (1, true, |operands, weights| {
                sys::ggml_get_rows(operands.context, weights, operands.indexes(&[39, 0, 17], 3))
            }),
            (3, true, |operands, weights| {
                let choices = operands.indexes(&[2, 0, 1, 2, 0, 1], 2);
                sys::ggml_mul_mat_id(operands.context, weights, operands.floats(1, 3), choices)
            }),
            (3, true, |operands, weights| {
                let choices = operands.indexes(&[2, 0, 1, 2], 2);
                sys::ggml_mul_mat_id(operands.context, weights, operands.floats(2, 2), choices)
            }),
            // The view comes after a product with the whole matrix, which has been planned by then.
            (1, false, |operands, weights| {
                let context = operands.context;
                let whole = sys::ggml_mul_mat(context, weights, operands.floats(70, 1));
                let stride = (*weights).nb[1];
                let last_row =
                    sys::ggml_view_2d(context, weights, COLUMNS, 1, stride, (ROWS as usize - 1) * stride);
                sys::ggml_add(context, whole, sys::ggml_mul_mat(context, last_row, operands.floats(70, 1)))
            }),
        ]
    };
    for (index, (matrices, stays_packed, graph)) in cases.into_iter().enumerate() {
        // SAFETY: The kernels are installed.
        let (ours, is_packed) = unsafe { run(packing_buffer_type(), matrices, graph) };
        // SAFETY: The call takes no pointers.
        let (theirs, _) = unsafe { run(sys::ggml_backend_cpu_buffer_type(), matrices, graph) };
        assert_eq!(is_packed, stays_packed, "graph {index}");
        // ggml rounds the activations' scales to 16 bits.
        assert!(ours.iter().zip(&theirs).all(|(ours, theirs)| (ours - theirs).abs() < 0.01), "graph {index}");
    }
}
