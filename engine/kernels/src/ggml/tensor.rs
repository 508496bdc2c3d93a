//! Reads ggml's tensors.

use llama_cpp_sys_2 as sys;

#[derive(Clone, Copy)]
pub struct Tensor<'a>(pub &'a sys::ggml_tensor);

impl<'a> Tensor<'a> {
    /// One of an op's operands.
    pub fn source(self, index: usize) -> Option<Self> {
        // SAFETY: A tensor's sources are null, or live as long as it does.
        unsafe { self.0.src[index].as_ref().map(Self) }
    }

    /// The extents, from that of a row outwards.
    pub fn shape(self) -> [usize; 4] {
        self.0.ne.map(|extent| extent as usize)
    }

    pub fn kind(self) -> sys::ggml_type {
        self.0.type_
    }

    pub fn is_contiguous(self) -> bool {
        // SAFETY: The call only reads the tensor.
        unsafe { sys::ggml_is_contiguous(self.0) }
    }

    /// Whether the numbers within each row are 32-bit floats side by side.
    pub fn has_float_rows(self) -> bool {
        self.kind() == sys::GGML_TYPE_F32 && self.0.nb[0] == size_of::<f32>()
    }

    pub fn row_count(self) -> usize {
        self.shape()[1..].iter().product()
    }

    pub fn at(self, indexes: [usize; 4]) -> *mut u8 {
        let offset = indexes.iter().zip(self.0.nb).map(|(index, stride)| index * stride).sum();
        self.0.data.cast::<u8>().wrapping_add(offset)
    }

    /// The starts of all rows, in order.
    pub fn rows(self) -> impl Iterator<Item = *mut u8> + 'a {
        let [_, inner, middle, outer] = self.shape();
        let planes = (0..outer).flat_map(move |third| (0..middle).map(move |second| (second, third)));
        planes
            .flat_map(move |(second, third)| (0..inner).map(move |first| self.at([0, first, second, third])))
    }
}
