//! A template value for integers past 128 bits, which Python has and minijinja lacks.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use minijinja::value::{DynObject, Object, ObjectRepr};
use minijinja::{Error, Value};
use num_bigint::BigInt;

use super::limits::invalid;
use crate::exact_json;

/// The most digits of an integer. Python also refuses to read or print a longer one.
const MAX_DIGITS: usize = 4300;
/// This many bits are enough for [`MAX_DIGITS`] digits.
pub const MAX_BITS: u64 = 14_285;

/// An integer that does not fit into 128 bits.
#[derive(Debug)]
struct BigInteger(BigInt);

impl Object for BigInteger {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn custom_cmp(self: &Arc<Self>, other: &DynObject) -> Option<Ordering> {
        Some(self.0.cmp(&other.downcast_ref::<Self>()?.0))
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

pub fn too_many_digits() -> Error {
    invalid(format!("an integer is longer than the limit of {MAX_DIGITS} digits"))
}

pub fn parse(digits: &str) -> Result<Value, Error> {
    if digits.trim_start_matches('-').len() > MAX_DIGITS {
        return Err(too_many_digits());
    }
    to_value(digits.parse().map_err(|_| invalid("an integer cannot be read"))?)
}

/// Wraps an integer only if it does not fit into 128 bits.
pub fn to_value(integer: BigInt) -> Result<Value, Error> {
    if integer.bits() > MAX_BITS {
        return Err(too_many_digits());
    }
    Ok(match i128::try_from(&integer) {
        Ok(small) => small.into(),
        Err(_) => Value::from_object(BigInteger(integer)),
    })
}

pub fn as_big(value: &Value) -> Option<&BigInt> {
    value.downcast_object_ref::<BigInteger>().map(|big| &big.0)
}

pub fn is_big(value: &Value) -> bool {
    as_big(value).is_some()
}

/// Whether a request's JSON holds an integer past 128 bits.
pub fn has_big_integer(json: &serde_json::Value) -> bool {
    if let Some(digits) = exact_json::long_integer(json) {
        return digits.parse::<i128>().is_err();
    }
    match json {
        serde_json::Value::Array(items) => items.iter().any(has_big_integer),
        serde_json::Value::Object(entries) => entries.values().any(has_big_integer),
        _ => false,
    }
}
