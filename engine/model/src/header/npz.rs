//! NumPy's archive of arrays.

use std::sync::LazyLock;

use regex::Regex;
use safetensors::Dtype;

use super::archive::Archive;
use super::cursor::Cursor;
use super::{Bytes, Table};
use crate::tensor::Stored;

/// The Python literal that starts an array, as NumPy writes it.
static LITERAL: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^\{'descr': '([^']{1,8})', 'fortran_order': (True|False), 'shape': \(([0-9, ]{0,200})\)")
        .expect("the pattern is valid")
});

pub fn read(bytes: &dyn Bytes) -> Result<Table, String> {
    let archive = Archive::open(bytes)?;
    let arrays = archive.entries.iter().map(|(name, entry)| {
        let (start, end) = archive.range(*entry)?;
        let stored = array(Cursor::new(bytes, start, end.min(start + 1024)), end);
        Ok((name.trim_end_matches(".npy").into(), stored.map_err(|cause| format!("`{name:.100}`: {cause}"))?))
    });
    arrays.collect()
}

fn array(mut cursor: Cursor, end: u64) -> Result<Stored, String> {
    let length_bytes = match cursor.take(8)? {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _] => 2,
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => 4,
        _ => return Err("this is not an array".into()),
    };
    let literal = cursor.text(length_bytes)?;
    let (_, [kind, is_fortran, shape]) =
        LITERAL.captures(&literal).ok_or("its header cannot be read")?.extract();
    let dtype = match kind {
        "<f4" => Dtype::F32,
        "<f2" => Dtype::F16,
        // NumPy has no bfloat16, so NVIDIA's tools store it as two opaque bytes.
        "|V2" | "<V2" => Dtype::BF16,
        "|i1" => Dtype::I8,
        "|u1" => Dtype::U8,
        "<f8" => Dtype::F64,
        "<i4" => Dtype::I32,
        "<i8" => Dtype::I64,
        _ => return Err(format!("arrays of the type {kind} are not read")),
    };
    let sizes = shape.split(',').map(str::trim).filter(|size| !size.is_empty()).map(str::parse);
    let shape = sizes.collect::<Result<_, _>>().map_err(|_| "its shape cannot be read")?;
    let mut stored = Stored::new(dtype, shape, cursor.position());
    stored.transposed = is_fortran == "True" && stored.shape.iter().filter(|size| **size > 1).count() > 1;
    if stored.bytes() != Some(end - cursor.position()) || (stored.transposed && stored.shape.len() > 2) {
        return Err(format!("its bytes do not make the shape {:?}", stored.shape));
    }
    Ok(stored)
}
