//! Reads the headers of the arrays in a NumPy `.npz` archive.

use std::sync::LazyLock;

use regex::Regex;
use safetensors::Dtype;

use super::ByteSource;
use super::archive::Archive;
use super::cursor::Cursor;
use crate::tensor::{StoredTensor, TensorTable};

const MAX_ARRAY_HEADER_BYTES: u64 = 1024;

/// Matches the Python dictionary that describes an array, as NumPy writes it.
static ARRAY_HEADER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^\{'descr': '([^']{1,8})', 'fortran_order': (True|False), 'shape': \(([0-9, ]{0,200})\)")
        .expect("the pattern is valid")
});

pub fn read(source: &dyn ByteSource) -> Result<TensorTable, String> {
    let archive = Archive::open(source)?;
    let mut tensors = TensorTable::new();
    for (name, entry) in &archive.entries {
        let data = archive.data_range(*entry)?;
        let cursor = Cursor::new(source, data.start..data.end.min(data.start + MAX_ARRAY_HEADER_BYTES));
        let stored = read_array(cursor, data.end).map_err(|cause| format!("`{name:.100}`: {cause}"))?;
        tensors.insert(name.trim_end_matches(".npy").into(), stored);
    }
    Ok(tensors)
}

/// Reads the header of one `.npy` entry, whose values end at the offset `data_end`.
fn read_array(mut cursor: Cursor, data_end: u64) -> Result<StoredTensor, String> {
    // The magic string is followed by the version. In version 1 the header's length has only two bytes.
    let length_bytes = match cursor.take(8)? {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _] => 2,
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => 4,
        _ => return Err("this is not an array".into()),
    };
    let header = cursor.read_string(length_bytes)?;
    let captures = ARRAY_HEADER.captures(&header).ok_or("its header cannot be read")?;
    let (_, [descriptor, fortran_order, shape]) = captures.extract();
    let dtype = parse_dtype(descriptor)?;
    let sizes = shape.split(',').map(str::trim).filter(|size| !size.is_empty());
    let shape = sizes.map(str::parse).collect::<Result<_, _>>().map_err(|_| "its shape cannot be read")?;

    let mut stored = StoredTensor::new(dtype, shape, cursor.position());
    // With only one axis longer than 1, both orders are the same.
    let long_axes = stored.shape.iter().filter(|size| **size > 1).count();
    stored.transposed = fortran_order == "True" && long_axes > 1;
    if stored.byte_size() != Some(data_end - cursor.position())
        || (stored.transposed && stored.shape.len() > 2)
    {
        return Err(format!("its bytes do not make the shape {:?}", stored.shape));
    }
    Ok(stored)
}

fn parse_dtype(descriptor: &str) -> Result<Dtype, String> {
    Ok(match descriptor {
        "<f4" => Dtype::F32,
        "<f2" => Dtype::F16,
        // NumPy has no bfloat16, so NVIDIA's tools store it as two opaque bytes.
        "|V2" | "<V2" => Dtype::BF16,
        "|i1" => Dtype::I8,
        "|u1" => Dtype::U8,
        "<f8" => Dtype::F64,
        "<i4" => Dtype::I32,
        "<i8" => Dtype::I64,
        _ => return Err(format!("arrays of the type {descriptor} are not read")),
    })
}
