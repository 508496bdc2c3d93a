//! The vector operations that the kernels are written in.

mod avx2;
mod avx512;

use std::arch::x86_64::{__m128, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};

pub use self::avx2::Avx2;
pub use self::avx512::Avx512;

/// Calls a function that is generic over [`Isa`] with the type for an `InstructionSet`.
macro_rules! for_instruction_set {
    ($set:expr, $function:ident($($argument:expr),*)) => {
        match $set {
            $crate::InstructionSet::Avx512Vnni => $function::<$crate::isa::Avx512>($($argument),*),
            $crate::InstructionSet::AvxVnni => $function::<$crate::isa::Avx2<true>>($($argument),*),
            $crate::InstructionSet::Avx2 => $function::<$crate::isa::Avx2<false>>($($argument),*),
        }
    };
}
pub(crate) use for_instruction_set;

/// Defines methods of [`Isa`] that are one expression each, and are always inlined.
macro_rules! operations {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {
        $(
            #[inline(always)]
            unsafe fn $name($($parameter: $type),*) $(-> $result)? {
                $body
            }
        )*
    };
}
use operations;

/// An instruction set, with vectors of [`Self::LANES`] lanes of 32 bits.
///
/// The processor must have the set, and pointers must be valid for a whole vector. A kernel is fast only if all of it
/// is inlined into [`Self::compiled`], so its functions and closures are marked `#[inline(always)]`.
pub trait Isa {
    const LANES: usize;
    /// Whether there are 32 vector registers, and not 16.
    const HAS_MANY_REGISTERS: bool;
    type Float: Copy;
    type Int: Copy;

    /// Runs code in a function of its own, which is compiled for this set.
    unsafe fn compiled<R>(kernel: impl FnOnce() -> R) -> R;

    unsafe fn splat(value: f32) -> Self::Float;
    unsafe fn load(from: *const f32) -> Self::Float;
    unsafe fn load_f16(from: *const u8) -> Self::Float;
    unsafe fn store(to: *mut f32, value: Self::Float);
    unsafe fn add(a: Self::Float, b: Self::Float) -> Self::Float;
    unsafe fn sub(a: Self::Float, b: Self::Float) -> Self::Float;
    unsafe fn mul(a: Self::Float, b: Self::Float) -> Self::Float;
    unsafe fn div(a: Self::Float, b: Self::Float) -> Self::Float;
    /// Returns `a * b + c`, rounded once.
    unsafe fn mul_add(a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    /// If either is NaN, this and [`Self::min`] return `b`.
    unsafe fn max(a: Self::Float, b: Self::Float) -> Self::Float;
    unsafe fn min(a: Self::Float, b: Self::Float) -> Self::Float;
    unsafe fn largest_lane(value: Self::Float) -> f32;
    /// The sum of the lanes of each of four vectors.
    unsafe fn sum_each(values: [Self::Float; 4]) -> __m128;

    unsafe fn to_float(value: Self::Int) -> Self::Float;
    unsafe fn from_bits(value: Self::Int) -> Self::Float;
    unsafe fn to_bits(value: Self::Float) -> Self::Int;

    unsafe fn splat_int(value: i32) -> Self::Int;
    unsafe fn load_int(from: *const u8) -> Self::Int;
    /// This and the next two widen one small integer into each lane.
    unsafe fn load_u8(from: *const u8) -> Self::Int;
    unsafe fn load_i8(from: *const u8) -> Self::Int;
    unsafe fn load_u16(from: *const u8) -> Self::Int;
    unsafe fn store_int(to: *mut u8, value: Self::Int);
    unsafe fn add_int(a: Self::Int, b: Self::Int) -> Self::Int;
    unsafe fn mul_int(a: Self::Int, b: Self::Int) -> Self::Int;
    unsafe fn and(a: Self::Int, b: Self::Int) -> Self::Int;
    unsafe fn or(a: Self::Int, b: Self::Int) -> Self::Int;
    unsafe fn xor(a: Self::Int, b: Self::Int) -> Self::Int;
    unsafe fn shift_left(value: Self::Int, count: usize) -> Self::Int;
    unsafe fn shift_right(value: Self::Int, count: usize) -> Self::Int;
    /// Replaces each byte, which is below 16, with that entry of the table.
    unsafe fn look_up(table: &[u8; 16], indexes: Self::Int) -> Self::Int;

    /// A dot product of up to 32 unsigned codes of `bits` bits with signed activations starts here, takes four of them
    /// in each lane at every [`Self::dot`], and ends with [`Self::end_dot`], which gives the sums plus `correction`.
    /// With 8 bits, `correction` must be -128 times the sum of the activations. In between, the sums have the form that
    /// suits the set.
    unsafe fn start_dot(bits: u32, correction: i32) -> Self::Int;
    unsafe fn dot(bits: u32, sums: Self::Int, codes: Self::Int, activations: Self::Int) -> Self::Int;
    unsafe fn end_dot(bits: u32, sums: Self::Int, correction: i32) -> Self::Int;
}

/// Asks for a cache line that is needed soon. Any address will do.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: A prefetch reads nothing.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// Like [`prefetch`], but only into the second level, for lines that would push each other out of the first.
#[inline(always)]
pub fn prefetch_far(address: *const u8) {
    // SAFETY: A prefetch reads nothing.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}
