//! The check `weights` for a GGUF that has no checkpoint: the marks that a broken download, disk or converter leaves.
//!
//! Sound models have zeros too: padding, unused tokens, dead neurons, biases. Those fill whole rows or whole columns,
//! and they are scattered, or come back in the matrix beside. Damage knows nothing of rows or of neighbours.

mod scan;

use std::collections::BTreeMap;
use std::ops::Range;

use enginery_model::header::gguf::Tensor;
use enginery_model::{Result, Weights};

use self::scan::{Row, Scan};
use crate::engine_file::EngineFile;
use crate::stored::ReadBack;
use crate::{Check, Name, Observer};

/// Zero rows in a run are damage if the matrix's other dead rows would line up so with less than this chance.
const MAX_CHANCE: f64 = 1e-9;
/// Vocabularies have tokens that no text holds side by side, such as the bytes that UTF-8 lacks.
const MIN_ZERO_TOKENS: usize = 64;
/// Narrower tensors are convolutions and the like, of which little can be said.
const MIN_COLUMNS: usize = 32;
const MAX_NAMED: usize = 24;
pub const POSITIONS: &str = "position_embd.weight";
/// GGUF's type of a token that is neither special nor unused.
const NORMAL_TOKEN: i32 = 1;

/// A ready GGUF as the reference reads it, and the model that it was made from.
#[derive(Clone, Copy)]
pub struct Original<'a> {
    pub stored: &'a ReadBack<'a>,
    pub weights: &'a dyn Weights,
}

struct Finding<'a> {
    tensor: &'a str,
    fault: String,
    /// A model can be made so on purpose, which its original then shows.
    may_be_meant: bool,
}

/// Zero rows that follow each other.
struct ZeroRun<'a> {
    tensor: &'a Tensor,
    rows: Range<usize>,
    is_unlikely: bool,
}

pub fn check(file: &EngineFile, original: Option<Original>, observer: &mut dyn Observer) -> Result<Check> {
    let readable = |tensor: &&Tensor| tensor.weights() > 0 && file.data.tensor(&tensor.name).is_ok();
    let mut layers = BTreeMap::<Option<usize>, Vec<&Tensor>>::new();
    for tensor in file.header.tensors.iter().filter(readable) {
        layers.entry(layer_of(tensor)).or_default().push(tensor);
    }
    let (mut findings, mut done) = (Vec::new(), 0);
    for tensors in layers.values() {
        for finding in inspect_layer(file, tensors)? {
            let is_meant = match original {
                Some(original) if finding.may_be_meant => original.has_same(finding.tensor)?,
                _ => false,
            };
            if !is_meant {
                findings.push(finding);
            }
        }
        done += tensors.iter().map(|tensor| tensor.weights()).sum::<u64>();
        observer.progress(done, file.summary.parameters);
    }
    // Only a long text would meet the last rows, and `context` takes them from this file on both sides.
    if let Some(original) = original
        && original.weights.description().learned_positions
        && findings.is_empty()
        && !original.has_same(POSITIONS)?
    {
        let fault = "has a row that is not the reference's".into();
        findings.push(Finding { tensor: POSITIONS, fault, may_be_meant: false });
    }
    if findings.is_empty() {
        let detail =
            "every weight is finite, and no tensor is blank, filled, torn or a copy of its neighbour";
        return Ok(Check::new(Name::Weights, true, detail, ""));
    }
    let named =
        findings.iter().take(MAX_NAMED).map(|found| format!("`{:.100}` {}", found.tensor, found.fault));
    let mut detail = named.collect::<Vec<_>>().join(", ");
    if findings.len() > MAX_NAMED {
        detail += &format!(", and {} more tensors are damaged", findings.len() - MAX_NAMED);
    }
    let mut hint = "the GGUF is damaged; get it again, or choose another".to_owned();
    if original.is_none() && findings.iter().all(|finding| finding.may_be_meant) {
        hint += ". If the model is meant to be so, name its original in `validate.reference`";
    }
    Ok(Check::new(Name::Weights, false, detail, &hint))
}

/// At most one finding for each tensor.
fn inspect_layer<'a>(file: &EngineFile, tensors: &[&'a Tensor]) -> Result<Vec<Finding<'a>>> {
    let (mut findings, mut runs) = (Vec::new(), Vec::new());
    for (index, tensor) in tensors.iter().copied().enumerate() {
        let scan = Scan::of(&file.data, &tensor.name, tensor.dimensions[0] as usize)?;
        let finding = |fault: String, may_be_meant| Finding { tensor: &tensor.name, fault, may_be_meant };
        let must_have_weights = is_matrix(tensor) || is_norm(tensor);
        if scan.has_nan {
            findings.push(finding("holds NaN or infinity".into(), false));
        } else if let Some(byte) = scan.fill {
            findings.push(finding(format!("is partly filled with the byte {byte:#04x}"), false));
        } else if !must_have_weights {
            continue;
        } else if scan.rows.iter().all(|row| *row == Row::Zero) {
            findings.push(finding("is all zeros".into(), true));
        } else if let Some(row) = scan.torn_row {
            findings.push(finding(format!("has a run of zeros that cuts through row {row}"), false));
        } else if let Some(other) = original_of_copy(file, tensor, &tensors[..index])? {
            findings.push(finding(format!("is a copy of `{other:.100}`"), true));
        } else if is_projection(tensor) || is_vocabulary(tensor) {
            runs.extend(zero_runs(file, tensor, &scan.rows));
        }
    }
    for (index, run) in runs.iter().enumerate().filter(|(_, run)| run.is_unlikely) {
        let has_twin = runs.iter().enumerate().any(|(other, twin)| other != index && run.is_twin_of(twin));
        let tensor: &Tensor = run.tensor;
        if !has_twin && findings.iter().all(|finding| finding.tensor != tensor.name) {
            let fault = format!("has only zeros in rows {} to {}", run.rows.start, run.rows.end - 1);
            findings.push(Finding { tensor: &tensor.name, fault, may_be_meant: true });
        }
    }
    Ok(findings)
}

fn layer_of(tensor: &Tensor) -> Option<usize> {
    tensor.name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}

/// Of one expert, in a tensor that holds several.
fn matrix_rows(tensor: &Tensor) -> usize {
    tensor.dimensions.get(1).map_or(1, |rows| *rows as usize)
}

/// A model may never have learned its token types, and the layers that predict further tokens are not run.
fn is_matrix(tensor: &Tensor) -> bool {
    let is_idle = tensor.name == "token_types.weight" || tensor.name.contains(".nextn.");
    let is_wide = tensor.dimensions[0] as usize >= MIN_COLUMNS;
    tensor.name.ends_with(".weight") && matrix_rows(tensor) > 1 && is_wide && !is_idle
}

fn is_norm(tensor: &Tensor) -> bool {
    tensor.name.ends_with("norm.weight") && !tensor.name.contains(".nextn.")
}

fn is_projection(tensor: &Tensor) -> bool {
    is_matrix(tensor)
        && [".attn_", ".ffn_", ".ssm_in.", ".ssm_out."].iter().any(|part| tensor.name.contains(part))
}

fn is_vocabulary(tensor: &Tensor) -> bool {
    ["token_embd.weight", "output.weight"].contains(&tensor.name.as_str())
}

/// Merged models repeat whole layers, and some models use their keys as values. No other two matrices are equal.
fn original_of_copy<'a>(
    file: &EngineFile,
    tensor: &Tensor,
    earlier: &[&'a Tensor],
) -> Result<Option<&'a str>> {
    if !is_projection(tensor) {
        return Ok(None);
    }
    let columns = tensor.dimensions[0] as usize;
    let is_key_or_value =
        |tensor: &Tensor| tensor.name.contains(".attn_k.") || tensor.name.contains(".attn_v.");
    'others: for other in earlier {
        let is_alike = other.ggml_type == tensor.ggml_type && other.weights() == tensor.weights();
        if !is_alike || (is_key_or_value(tensor) && is_key_or_value(other)) {
            continue;
        }
        for first in (0..tensor.weights() as usize).step_by(columns) {
            let row = |name: &str| file.data.read_bytes(name, first, columns);
            if row(&tensor.name)? != row(&other.name)? {
                continue 'others;
            }
        }
        return Ok(Some(&other.name));
    }
    Ok(None)
}

fn zero_runs<'a>(file: &EngineFile, tensor: &'a Tensor, rows: &[Row]) -> Vec<ZeroRun<'a>> {
    let is_dead = |row: &&Row| matches!(row, Row::Zero | Row::Faint);
    let size = matrix_rows(tensor);
    let dead: Vec<usize> = rows.chunks(size).map(|matrix| matrix.iter().filter(is_dead).count()).collect();
    let (mut runs, mut end) = (Vec::new(), 0);
    for alike in rows.chunk_by(|a, b| a == b) {
        let start = end;
        end += alike.len();
        if alike[0] != Row::Zero || alike.len() == 1 {
            continue;
        }
        // The share of dead rows in the rest of the matrix in which the run starts, by the rule of succession.
        let inside = alike.len().min(size - start % size);
        let share = (dead[start / size] - inside + 1) as f64 / (size - inside + 2) as f64;
        let mut is_unlikely = rows.len() as f64 * share.powf(alike.len() as f64) < MAX_CHANCE;
        if is_vocabulary(tensor) {
            let tokens = normal_tokens(file, start..end);
            let is_padding = end == rows.len() && tokens < rows.len() / 16;
            is_unlikely &= tokens >= MIN_ZERO_TOKENS && !is_padding;
        }
        runs.push(ZeroRun { tensor, rows: start..end, is_unlikely });
    }
    runs
}

/// How many of these tokens are ordinary pieces of text.
fn normal_tokens(file: &EngineFile, tokens: Range<usize>) -> usize {
    let key = file.header.keys.iter().find(|key| key.name == "tokenizer.ggml.token_type");
    // The list ends the key's bytes.
    let listed =
        key.and_then(|key| key.bytes.get(key.bytes.len().checked_sub(4 * file.summary.vocabulary)?..));
    let Some(listed) = listed else { return tokens.len() };
    let types = listed.as_chunks().0.iter().skip(tokens.start).take(tokens.len());
    types.filter(|bytes| i32::from_le_bytes(**bytes) == NORMAL_TOKEN).count()
}

impl ZeroRun<'_> {
    /// Padding and pruning take as many rows, or as many experts, from two matrices of a layer.
    fn is_twin_of(&self, other: &Self) -> bool {
        let experts = |run: &Self| {
            let size = matrix_rows(run.tensor);
            let is_whole = run.rows.start.is_multiple_of(size) && run.rows.end.is_multiple_of(size);
            is_whole.then(|| run.rows.start / size..run.rows.end / size)
        };
        self.rows.len() == other.rows.len() || (experts(self).is_some() && experts(self) == experts(other))
    }
}

impl Original<'_> {
    /// Whether each row of the tensor is nearer to the original's than any blank or foreign row would be.
    fn has_same(&self, tensor: &str) -> Result<bool> {
        let model = self.weights.description();
        let roles: Vec<_> = model.roles().filter(|role| self.stored.name(*role) == tensor).collect();
        for role in &roles {
            let (rows, columns) = model.shape(*role);
            let (mut ours, mut theirs) = (vec![0.0f32; columns], vec![0.0f32; columns]);
            for row in 0..rows {
                self.stored.read(*role, row, &mut ours)?;
                self.weights.read(*role, row, &mut theirs)?;
                let error: f32 = ours.iter().zip(&theirs).map(|(a, b)| (a - b).powi(2)).sum();
                let length: f32 = theirs.iter().map(|value| value * value).sum();
                if error > 0.8 * length + 1e-8 * columns as f32 {
                    return Ok(false);
                }
            }
        }
        Ok(!roles.is_empty())
    }
}
