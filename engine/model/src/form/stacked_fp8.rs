//! Reads FP8 experts that share one tensor, as `transformers` 5 saves them. Each expert has its own blocks of scales.

use std::sync::Arc;

use safetensors::Dtype;

use super::TensorError;
use super::orientation::matrix_of_expert;
use super::quantization_config::QuantizationConfig;
use super::quantized_module::ModuleReader;
use crate::family::TensorLocation;
use crate::tensor::{RowConcat, SharedTensor, TensorTable};

/// Returns `None` if there is no such stack at this location.
pub fn take_stacked_fp8(
    table: &mut TensorTable,
    config: &QuantizationConfig,
    location: &TensorLocation,
) -> Result<Option<SharedTensor>, TensorError> {
    let name = &location.tensor;
    let [experts, rows, columns] = location.shape[..] else { return Ok(None) };
    let Some(levels) = table.get(name).filter(|stored| stored.dtype == Dtype::F8_E4M3).cloned() else {
        return Ok(None);
    };
    table.remove(name);
    let scales_name = format!("{name}_scale_inv");
    let scales = table.remove(&scales_name).ok_or_else(|| TensorError::missing(&scales_name))?;
    for (name, stored) in [(name, &levels), (&scales_name, &scales)] {
        if stored.shape.len() != 3 || stored.shape[0] != experts || stored.transposed {
            let cause = format!("`{name}` is {:?}, not a matrix for each of {experts} experts", stored.shape);
            return Err(TensorError::WrongShape(cause));
        }
    }

    // Each expert is read as if it were a module of its own.
    let mut parts: Vec<SharedTensor> = Vec::new();
    for expert in 0..experts {
        let mut module = TensorTable::new();
        for (field, stack) in [("weight", &levels), ("weight_scale_inv", &scales)] {
            let matrix = matrix_of_expert(stack, expert);
            module.insert(
                format!("{name}.{field}"),
                if location.transposed { matrix.transpose() } else { matrix },
            );
        }
        let reader = ModuleReader { config, table: &mut module, name, rows, columns };
        parts.push(Arc::new(reader.take_quantized()?.expect("the levels are FP8")));
    }
    Ok(Some(Arc::new(RowConcat { parts, rows_per_part: rows, columns })))
}
