//! Large products on a GPU. Everything else stays on the CPU, which also takes over if the GPU fails.

#[cfg(feature = "candle")]
mod gpu;
mod multiply;
#[cfg(test)]
mod tests;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rayon::prelude::*;

use self::multiply::Multiply;
use crate::cpu_matmul::{self, BLOCK_ROWS};
use crate::matrix::Matrix;

/// A product with fewer multiplications stays on the CPU, since copying it to the GPU and back would take longer.
const MIN_OPERATIONS: usize = 1 << 27;
/// The device holds at most this many values of the weights at once, and as many of the result.
const MAX_VALUES: usize = 1 << 26;

static CHOSEN: OnceLock<MatmulDevice> = OnceLock::new();

pub(crate) struct MatmulDevice {
    name: &'static str,
    multiply: Box<Multiply>,
    has_failed: AtomicBool,
}

/// Makes this process use the first GPU from now on, and returns the GPU's kind. Returns `None` if the build has no GPU
/// support.
pub fn open() -> Result<Option<&'static str>, String> {
    #[cfg(feature = "candle")]
    let gpu = gpu::first()?;
    #[cfg(not(feature = "candle"))]
    let gpu = None;
    let device = gpu.map(|(name, multiply)| MatmulDevice::verified(name, multiply)).transpose()?;
    Ok(device.map(|device| CHOSEN.get_or_init(|| device).name))
}

/// The device, if there is one and a product of these sizes is worth sending to it.
pub(crate) fn for_sizes(sizes: [usize; 3]) -> Option<&'static MatmulDevice> {
    let is_large = sizes.into_iter().fold(1, usize::saturating_mul) >= MIN_OPERATIONS;
    CHOSEN.get().filter(|device| is_large && !device.has_failed.load(Relaxed))
}

impl MatmulDevice {
    /// Tests the device against the CPU, because GPU libraries can be set to multiply with fewer bits than float32.
    fn verified(name: &'static str, multiply: Box<Multiply>) -> Result<Self, String> {
        const COLUMNS: usize = 512;
        // Sines use all bits of their mantissas, so any loss of precision shows.
        let waves = |rows: usize, step: f32| Matrix {
            values: (0..rows * COLUMNS).map(|index| (index as f32 * step).sin()).collect(),
            columns: COLUMNS,
        };
        let x = waves(192, 0.7);
        let w = waves(256, 1.9);
        let actual = multiply(&x, &w)?;
        let Ok(expected) = cpu_matmul::matmul(&x, w.rows(), w.row_reader());
        let is_exact = actual.values.len() == expected.values.len()
            && actual.values.iter().zip(&expected.values).all(|(a, b)| (a - b).abs() < 2e-4);
        if !is_exact {
            return Err(format!("{name} does not multiply with the precision of float32"));
        }
        Ok(Self { name, multiply, has_failed: AtomicBool::new(false) })
    }

    /// Computes `x · wᵀ`. Returns `None` if the device failed, and it is then not used again.
    pub(crate) fn matmul<E: Send>(
        &self,
        x: &Matrix,
        outputs: usize,
        read: impl Fn(usize, &mut [f32]) -> Result<(), E> + Sync,
    ) -> Result<Option<Matrix>, E> {
        self.matmul_in_parts(x, outputs, (MAX_VALUES / x.columns.max(x.rows())).max(1), read)
    }

    fn matmul_in_parts<E: Send>(
        &self,
        x: &Matrix,
        outputs: usize,
        rows_per_part: usize,
        read: impl Fn(usize, &mut [f32]) -> Result<(), E> + Sync,
    ) -> Result<Option<Matrix>, E> {
        let mut result = Matrix::zeros(x.rows(), outputs);
        for first in (0..outputs).step_by(rows_per_part) {
            let mut w = Matrix::zeros(rows_per_part.min(outputs - first), x.columns);
            let blocks = w.values.par_chunks_mut(BLOCK_ROWS * x.columns).enumerate();
            blocks.try_for_each(|(index, out)| read(first + BLOCK_ROWS * index, out))?;
            match (self.multiply)(x, &w) {
                Ok(sums) => {
                    result = result
                        .map_rows(|row, out| out[first..][..sums.columns].copy_from_slice(sums.row(row)));
                }
                Err(cause) => {
                    self.has_failed.store(true, Relaxed);
                    tracing::warn!("{} failed, so the CPU goes on: {cause}", self.name);
                    return Ok(None);
                }
            }
        }
        Ok(Some(result))
    }
}
