//! Tests of the code around a GPU, with the CPU in its place.

use std::sync::atomic::AtomicUsize;

use super::*;
use crate::cpu_matmul::tests::matrix;
use crate::matmul::matmul_transposed;

/// candle's own CPU code where it is built, and ours otherwise.
fn exact() -> Box<Multiply> {
    #[cfg(feature = "candle")]
    return gpu::multiply_on(candle_core::Device::Cpu);
    #[cfg(not(feature = "candle"))]
    Box::new(|x, w| Ok(matmul_transposed(x, w)))
}

fn matmul_in_parts(device: &MatmulDevice, x: &Matrix, w: &Matrix, part: usize) -> Option<Vec<f32>> {
    let Ok(result) = device.matmul_in_parts(x, w.rows(), part, w.row_reader());
    result.map(|result| result.values)
}

#[test]
fn parts_of_any_size_give_the_product() {
    let device = MatmulDevice::verified("a device", exact()).unwrap();
    let (x, w) = (matrix(13, 70, 5), matrix(3 * BLOCK_ROWS + 9, 70, 7));
    for part in [1, BLOCK_ROWS, BLOCK_ROWS + 5, 1000] {
        assert_eq!(matmul_in_parts(&device, &x, &w, part), Some(matmul_transposed(&x, &w).values));
    }
}

#[test]
fn a_device_that_drops_bits_is_refused() {
    // TF32 keeps ten bits of each factor.
    let cut = |m: &Matrix| m.clone().zip_with(m, |x, _| f32::from_bits((x.to_bits() + 0x1000) & !0x1fff));
    let refusal =
        MatmulDevice::verified("a device", Box::new(move |x, w| Ok(matmul_transposed(&cut(x), &cut(w)))));
    assert_eq!(refusal.err().unwrap(), "a device does not multiply with the precision of float32");
}

#[test]
fn a_device_that_fails_halfway_gives_no_result() {
    let (calls, multiply) = (AtomicUsize::new(0), exact());
    let failing = move |x: &Matrix, w: &Matrix| match calls.fetch_add(1, Relaxed) {
        ..2 => multiply(x, w),
        _ => Err("out of memory".into()),
    };
    let device = MatmulDevice::verified("a device", Box::new(failing)).unwrap();
    assert_eq!(matmul_in_parts(&device, &matrix(4, 8, 5), &matrix(20, 8, 7), 10), None);
    assert!(device.has_failed.load(Relaxed));
}
