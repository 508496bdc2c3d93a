//! The check `weights` for a GGUF that has no checkpoint. It looks for the marks that a broken download, disk or
//! converter leaves.
//!
//! Sound models have zeros too: padding, unused tokens, dead neurons, biases. Those fill whole rows or whole columns,
//! and they are scattered, or recur in a neighbouring matrix. Damage respects neither rows nor neighbours.

pub mod original;
mod scan;
mod tensors;
mod zero_runs;

use std::collections::BTreeMap;

use enginery_model::Result;
use enginery_model::header::gguf::GgufTensorInfo;

use self::original::OriginalModel;
use self::scan::{RowKind, TensorScan};
use self::tensors::{is_key_or_value, is_norm, is_projection, is_trained_matrix, is_vocabulary};
use self::zero_runs::{find_zero_runs, unexplained_runs};
use crate::check::{Check, CheckName};
use crate::engine_file::{EngineFile, POSITION_EMBEDDING};
use crate::observer::ProgressObserver;

/// The check's detail names this many damaged tensors, and counts the rest.
const MAX_NAMED_TENSORS: usize = 24;

/// A tensor that looks damaged.
struct Finding<'a> {
    tensor: &'a str,
    /// What is wrong, as the rest of a sentence whose subject is the tensor.
    fault: String,
    /// Whether a sound model could have this fault on purpose. If so, the original model has the same weights.
    may_be_intended: bool,
}

impl<'a> Finding<'a> {
    fn certain(tensor: &'a str, fault: impl Into<String>) -> Self {
        Self { tensor, fault: fault.into(), may_be_intended: false }
    }

    fn suspected(tensor: &'a str, fault: impl Into<String>) -> Self {
        Self { tensor, fault: fault.into(), may_be_intended: true }
    }
}

/// Scans every tensor. Blank rows and copies pass if the `original` model has them too.
pub fn check(
    file: &EngineFile,
    original: Option<OriginalModel>,
    observer: &mut dyn ProgressObserver,
) -> Result<Check> {
    let mut findings = Vec::new();
    let mut done = 0;
    for layer_tensors in tensors_by_layer(file).values() {
        for finding in inspect_layer(file, layer_tensors)? {
            let is_intended = match original {
                Some(original) if finding.may_be_intended => original.has_same_tensor(finding.tensor)?,
                _ => false,
            };
            if !is_intended {
                findings.push(finding);
            }
        }
        done += layer_tensors.iter().map(|tensor| tensor.weight_count()).sum::<u64>();
        observer.progress(done, file.summary.parameters);
    }
    // No other check would notice damage to the last learned positions: only a long text reaches them, and in `context`
    // both the engine and the reference read them from this file. So they are compared with the original's here.
    if let Some(original) = original
        && original.weights.description().learned_positions
        && findings.is_empty()
        && !original.has_same_tensor(POSITION_EMBEDDING)?
    {
        findings.push(Finding::certain(POSITION_EMBEDDING, "has a row that is not the reference's"));
    }

    if findings.is_empty() {
        let detail =
            "every weight is finite, and no tensor is blank, filled, torn or a copy of its neighbour";
        return Ok(Check::passed(CheckName::Weights, detail));
    }
    let mut hint = "the GGUF is damaged; get it again, or choose another".to_owned();
    if original.is_none() && findings.iter().all(|finding| finding.may_be_intended) {
        hint += ". If the model is meant to be so, name its original in `validate.reference`";
    }
    Ok(Check::failed(CheckName::Weights, describe_findings(&findings), &hint))
}

/// Groups the tensors that ggml can read by their layer. Those outside all layers form one more group.
fn tensors_by_layer(file: &EngineFile) -> BTreeMap<Option<usize>, Vec<&GgufTensorInfo>> {
    let mut layers = BTreeMap::<Option<usize>, Vec<&GgufTensorInfo>>::new();
    for tensor in &file.header.tensors {
        if tensor.weight_count() > 0 && file.has_tensor(&tensor.name) {
            layers.entry(tensors::layer_index(tensor)).or_default().push(tensor);
        }
    }
    layers
}

fn describe_findings(findings: &[Finding]) -> String {
    let named: Vec<String> = findings
        .iter()
        .take(MAX_NAMED_TENSORS)
        .map(|finding| format!("`{:.100}` {}", finding.tensor, finding.fault))
        .collect();
    let mut detail = named.join(", ");
    if findings.len() > MAX_NAMED_TENSORS {
        detail += &format!(", and {} more tensors are damaged", findings.len() - MAX_NAMED_TENSORS);
    }
    detail
}

/// Returns at most one finding for each tensor of a layer.
fn inspect_layer<'a>(file: &EngineFile, layer_tensors: &[&'a GgufTensorInfo]) -> Result<Vec<Finding<'a>>> {
    let mut findings = Vec::new();
    let mut zero_runs = Vec::new();
    for (index, &tensor) in layer_tensors.iter().enumerate() {
        let scan = TensorScan::read(&file.data, &tensor.name, tensors::column_count(tensor))?;
        if let Some(finding) = inspect_tensor(file, tensor, &scan, &layer_tensors[..index])? {
            findings.push(finding);
        } else if is_projection(tensor) || (is_vocabulary(tensor) && is_trained_matrix(tensor)) {
            zero_runs.extend(find_zero_runs(file, tensor, &scan.rows));
        }
    }
    for run in unexplained_runs(&zero_runs) {
        let tensor: &'a GgufTensorInfo = run.tensor;
        if findings.iter().all(|finding| finding.tensor != tensor.name) {
            let fault = format!("has only zeros in rows {} to {}", run.rows.start, run.rows.end - 1);
            findings.push(Finding::suspected(&tensor.name, fault));
        }
    }
    Ok(findings)
}

/// Looks for every kind of damage except runs of zero rows, which are judged for a whole layer.
fn inspect_tensor<'a>(
    file: &EngineFile,
    tensor: &'a GgufTensorInfo,
    scan: &TensorScan,
    earlier_tensors: &[&GgufTensorInfo],
) -> Result<Option<Finding<'a>>> {
    let name = &tensor.name;
    if scan.has_non_finite {
        return Ok(Some(Finding::certain(name, "holds NaN or infinity")));
    }
    if let Some(byte) = scan.fill_byte {
        return Ok(Some(Finding::certain(name, format!("is partly filled with the byte {byte:#04x}"))));
    }
    // Any other tensor, such as a bias, may well hold zeros.
    if !is_trained_matrix(tensor) && !is_norm(tensor) {
        return Ok(None);
    }
    if scan.rows.iter().all(|row| *row == RowKind::Zero) {
        return Ok(Some(Finding::suspected(name, "is all zeros")));
    }
    if let Some(row) = scan.torn_row {
        return Ok(Some(Finding::certain(name, format!("has a run of zeros that cuts through row {row}"))));
    }
    if let Some(source) = find_equal_matrix(file, tensor, earlier_tensors)? {
        return Ok(Some(Finding::suspected(name, format!("is a copy of `{:.100}`", source.name))));
    }
    Ok(None)
}

/// Finds the matrix of which this one is a copy. Merged models repeat whole layers, so the `candidates` are of the same
/// layer. Some models use their keys as values; no other two matrices of a layer are equal.
fn find_equal_matrix<'a>(
    file: &EngineFile,
    tensor: &GgufTensorInfo,
    candidates: &[&'a GgufTensorInfo],
) -> Result<Option<&'a GgufTensorInfo>> {
    if !is_projection(tensor) {
        return Ok(None);
    }
    for &candidate in candidates {
        let has_same_format =
            candidate.ggml_type == tensor.ggml_type && candidate.weight_count() == tensor.weight_count();
        let may_be_equal = is_key_or_value(tensor) && is_key_or_value(candidate);
        if has_same_format && !may_be_equal && have_equal_bytes(file, tensor, candidate)? {
            return Ok(Some(candidate));
        }
    }
    Ok(None)
}

/// Compares row by row, so that two different matrices cost only one row.
fn have_equal_bytes(file: &EngineFile, a: &GgufTensorInfo, b: &GgufTensorInfo) -> Result<bool> {
    let columns = tensors::column_count(a);
    for first in (0..a.weight_count() as usize).step_by(columns) {
        if file.data.read_bytes(&a.name, first, columns)? != file.data.read_bytes(&b.name, first, columns)? {
            return Ok(false);
        }
    }
    Ok(true)
}
