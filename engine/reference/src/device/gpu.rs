//! Matrix products on a GPU through candle, which shares no kernel with the runtime.

use candle_core::{Device, Tensor, utils};

use super::multiply::Multiply;
use crate::matrix::Matrix;

/// Opens the first GPU, and returns its kind (CUDA or Metal) with a function that multiplies on it.
pub fn first() -> Result<Option<(&'static str, Box<Multiply>)>, String> {
    let (name, device) = if utils::cuda_is_available() {
        ("CUDA", Device::new_cuda(0))
    } else if utils::metal_is_available() {
        ("Metal", Device::new_metal(0))
    } else {
        return Ok(None);
    };
    let device = device.map_err(|cause| format!("no {name} device can be opened: {cause}"))?;
    Ok(Some((name, multiply_on(device))))
}

pub fn multiply_on(device: Device) -> Box<Multiply> {
    Box::new(move |x, w| multiply(&device, x, w).map_err(|cause| cause.to_string()))
}

fn multiply(device: &Device, x: &Matrix, w: &Matrix) -> candle_core::Result<Matrix> {
    let [left, right] = [x, w].map(|m| Tensor::from_slice(&m.values, (m.rows(), m.columns), device));
    let values = left?.matmul(&right?.t()?)?.flatten_all()?.to_vec1()?;
    Ok(Matrix { values, columns: w.rows() })
}
