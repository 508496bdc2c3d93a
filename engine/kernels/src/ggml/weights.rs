//! Weights in the kernels' own buffer: which ones go there, and how they are packed and unpacked.

use std::ffi::c_void;
use std::num::NonZero;
use std::slice;

use llama_cpp_sys_2 as sys;

use super::setup;
use super::tensor::Tensor;
use crate::product::{Kernel, Layout};

/// A matrix with fewer rows would be mostly padding.
const MIN_ROWS: usize = 16;
/// A smaller tensor is packed sooner than a thread starts.
const BYTES_PER_PACKING_THREAD: usize = 1 << 20;
const MAX_PACKING_THREADS: usize = 8;

/// A tensor is packed if its `extra` is the address of this.
static PACKED: u8 = 0;

fn packed_mark() -> *mut c_void {
    (&raw const PACKED).cast_mut().cast()
}

/// A matrix, or a stack of them, of a type and shape that has a kernel.
pub struct Weights {
    pub kernel: Kernel,
    pub layout: Layout,
    pub columns: usize,
    pub rows: usize,
    pub matrices: usize,
    pub data: *mut u8,
}

impl Weights {
    pub fn new(tensor: Tensor) -> Option<Self> {
        let setup = setup().filter(|setup| setup.takes_products)?;
        let kernel = Kernel::new(setup.instruction_set, tensor.kind())?;
        let [columns, rows, matrices, stacks] = tensor.shape();
        if rows < MIN_ROWS || columns == 0 || stacks != 1 || !tensor.is_contiguous() {
            return None;
        }
        Some(Self {
            kernel,
            layout: kernel.layout(columns),
            columns,
            rows,
            matrices,
            data: tensor.0.data.cast(),
        })
    }

    pub fn if_packed(tensor: Tensor) -> Option<Self> {
        if tensor.0.extra == packed_mark() { Self::new(tensor) } else { None }
    }

    pub fn packed_bytes(&self) -> usize {
        self.matrices * self.layout.matrix_bytes(self.rows)
    }

    pub unsafe fn packed(&self) -> &[u8] {
        slice::from_raw_parts(self.data, self.packed_bytes())
    }
}

/// Stores a whole tensor, as it is in the GGUF, in its place.
pub unsafe fn pack(tensor: &mut sys::ggml_tensor, bytes: &[u8]) {
    let Some(weights) = Weights::new(Tensor(tensor)) else {
        return tensor.data.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
    };
    let layout = weights.layout;
    let sources =
        bytes.chunks(weights.rows * layout.row_bytes).flat_map(|matrix| matrix.chunks(layout.panel_bytes()));
    let targets =
        slice::from_raw_parts_mut(weights.data, weights.packed_bytes()).chunks_mut(layout.panel_bytes());
    let mut panels: Vec<(&[u8], &mut [u8])> = sources.zip(targets).collect();

    let cores = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_PACKING_THREADS);
    let share = panels.len().div_ceil((bytes.len() / BYTES_PER_PACKING_THREAD).clamp(1, cores));
    let pack_all = move |panels: &mut [(&[u8], &mut [u8])]| {
        for (rows, panel) in panels {
            layout.pack_panel(rows, panel);
        }
    };
    let (own, others) = panels.split_at_mut(share);
    std::thread::scope(|scope| {
        for panels in others.chunks_mut(share) {
            scope.spawn(move || pack_all(panels));
        }
        pack_all(own);
    });
    tensor.extra = packed_mark();
}

/// Gives a packed tensor its original layout again, for good, so that ggml's own kernels can read it. No graph that
/// uses it may be running.
pub unsafe fn unpack(tensor: *mut sys::ggml_tensor) {
    let Some(weights) = Weights::if_packed(Tensor(&*tensor)) else { return };
    let layout = weights.layout;
    let packed = weights.packed().to_vec();
    let plain = slice::from_raw_parts_mut(weights.data, weights.matrices * weights.rows * layout.row_bytes);
    for (index, bytes) in plain.chunks_mut(layout.row_bytes).enumerate() {
        let matrix = &packed[index / weights.rows * layout.matrix_bytes(weights.rows)..];
        layout.unpack_row(matrix, index % weights.rows, bytes);
    }
    (*tensor).extra = std::ptr::null_mut();
}

/// Asks for huge pages. They take fewer faults to fill, and fewer misses of the address cache to read.
pub unsafe fn prefer_huge_pages(start: *mut u8, size: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = start.align_offset(HUGE_PAGE);
    if size >= skipped + HUGE_PAGE {
        // The advice may be refused, which only costs time.
        libc::madvise(
            start.add(skipped).cast(),
            (size - skipped) / HUGE_PAGE * HUGE_PAGE,
            libc::MADV_HUGEPAGE,
        );
    }
}
