//! Integers past 128 bits, which Python has and minijinja lacks.
//!
//! minijinja's operators take no object for a number. So for a request with such an integer, a template's
//! operators are [rewritten](super::rewrite) as calls of [`operate`].

use std::cmp::Ordering;
use std::fmt;
use std::sync::{Arc, LazyLock};

use minijinja::value::{DynObject, Object, ObjectRepr, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, context, filters, tests};
use num_bigint::{BigInt, Sign};

use super::{FUEL, MAX_TEXT_BYTES, invalid, numbers, too_long};
use crate::exact_json;

/// The names under which a template finds [`operate`], [`compare_chain`] and [`negate`].
pub const OPERATE: &str = "__operate";
pub const COMPARE_CHAIN: &str = "__compare_chain";
pub const NEGATE: &str = "__negate";

/// Python reads and prints no longer integer either.
const MAX_DIGITS: usize = 4300;
/// Enough for that many digits.
const MAX_BITS: u64 = 14_285;

/// Each comparison, with the names that it has as a test.
const COMPARISONS: [(&str, &[&str]); 6] = [
    ("==", &["==", "eq", "equalto"]),
    ("!=", &["!=", "ne"]),
    ("<", &["<", "lt", "lessthan"]),
    ("<=", &["<=", "le"]),
    (">", &[">", "gt", "greaterthan"]),
    (">=", &[">=", "ge"]),
];

#[derive(Debug)]
struct Long(BigInt);

impl Object for Long {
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

fn too_many_digits() -> Error {
    invalid(format!("an integer is longer than the limit of {MAX_DIGITS} digits"))
}

pub fn parse(digits: &str) -> Result<Value, Error> {
    if digits.trim_start_matches('-').len() > MAX_DIGITS {
        return Err(too_many_digits());
    }
    to_value(digits.parse().map_err(|_| invalid("an integer cannot be read"))?)
}

fn to_value(integer: BigInt) -> Result<Value, Error> {
    if integer.bits() > MAX_BITS {
        return Err(too_many_digits());
    }
    Ok(match i128::try_from(&integer) {
        Ok(short) => short.into(),
        Err(_) => Value::from_object(Long(integer)),
    })
}

fn long(value: &Value) -> Option<&BigInt> {
    value.downcast_object_ref::<Long>().map(|long| &long.0)
}

pub fn is_long(value: &Value) -> bool {
    long(value).is_some()
}

/// Whether a request's JSON holds an integer past 128 bits.
pub fn has_long(json: &serde_json::Value) -> bool {
    if let Some(digits) = exact_json::long_integer(json) {
        return digits.parse::<i128>().is_err();
    }
    match json {
        serde_json::Value::Array(items) => items.iter().any(has_long),
        serde_json::Value::Object(entries) => entries.values().any(has_long),
        _ => false,
    }
}

/// An integer of any length. Python takes a boolean for one too.
fn integer(value: &Value) -> Option<BigInt> {
    match value.kind() {
        ValueKind::Bool => Some(u8::from(value.is_true()).into()),
        ValueKind::Number if value.is_integer() => value.to_string().parse().ok(),
        _ => long(value).cloned(),
    }
}

/// The nearest float for a long integer. Any other value stays as it is.
fn rounded(value: &Value) -> Result<Value, Error> {
    let Some(long) = long(value) else { return Ok(value.clone()) };
    match long.to_string().parse::<f64>() {
        Ok(float) if float.is_finite() => Ok(float.into()),
        _ => Err(invalid("an integer is too large for a float")),
    }
}

/// The exact order of two values. `None` for NaN, and for a long integer beside what is no number.
fn order(left: &Value, right: &Value) -> Option<Ordering> {
    if !is_long(left) && !is_long(right) {
        return Some(left.cmp(right));
    }
    // A float's fraction cannot matter beside an integer of this length.
    let whole = |value: &Value| match numbers::float(value) {
        Some(float) if float.is_infinite() => Some(BigInt::from(float.signum() as i8) << MAX_BITS),
        Some(float) => format!("{float:.0}").parse().ok(),
        None => integer(value),
    };
    Some(whole(left)?.cmp(&whole(right)?))
}

fn compare(left: &Value, operator: &str, right: &Value) -> bool {
    match operator {
        "==" | "!=" if !is_long(left) && !is_long(right) => (left == right) == (operator == "=="),
        "==" => order(left, right).is_some_and(Ordering::is_eq),
        "!=" => order(left, right).is_none_or(Ordering::is_ne),
        "<" => order(left, right).is_some_and(Ordering::is_lt),
        "<=" => order(left, right).is_some_and(Ordering::is_le),
        ">" => order(left, right).is_some_and(Ordering::is_gt),
        _ => order(left, right).is_some_and(Ordering::is_ge),
    }
}

/// For `a < b <= c`. `rest` has an operator and an operand in turn.
fn compare_chain(first: &Value, rest: Rest<Value>) -> bool {
    let mut left = first;
    for [operator, right] in rest.as_chunks().0 {
        if !compare(left, operator.as_str().unwrap_or_default(), right) {
            return false;
        }
        left = right;
    }
    true
}

/// One of Jinja's arithmetic operators, or `~`.
pub fn operate(left: &Value, operator: &str, right: &Value) -> Result<Value, Error> {
    if operator == "~" {
        return natively(numbers::spelled(left)?, operator, numbers::spelled(right)?);
    }
    if !is_long(left) && !is_long(right) {
        return natively(left.clone(), operator, right.clone());
    }
    if let (Some(left), Some(right)) = (integer(left), integer(right))
        && let Some(result) = exactly(left, operator, right)?
    {
        return to_value(result);
    }
    natively(rounded(left)?, operator, rounded(right)?)
}

/// `None` where Python gives a float, or refuses to divide by zero.
fn exactly(left: BigInt, operator: &str, right: BigInt) -> Result<Option<BigInt>, Error> {
    Ok(Some(match operator {
        "+" => left + right,
        "-" => left - right,
        "*" => left * right,
        "//" | "%" if right != BigInt::ZERO => {
            // Python rounds a quotient down, and Rust towards zero.
            let remainder = (&left % &right + &right) % &right;
            if operator == "%" { remainder } else { (left - remainder) / right }
        }
        "**" if right.sign() != Sign::Minus => match u32::try_from(&right) {
            Ok(power) if left.bits().saturating_sub(1) * u64::from(power) <= MAX_BITS => left.pow(power),
            _ => return Err(too_many_digits()),
        },
        _ => return Ok(None),
    }))
}

/// With minijinja's own operator.
fn natively(left: Value, operator: &str, right: Value) -> Result<Value, Error> {
    static PLAIN: LazyLock<Environment> = LazyLock::new(|| {
        let mut environment = Environment::empty();
        environment.set_fuel(Some(FUEL));
        environment
    });
    // A template can call this by its name, with any text.
    if !["+", "-", "*", "/", "//", "%", "**", "~"].contains(&operator) {
        return Err(invalid("the operator is unknown"));
    }
    let expression = PLAIN.compile_expression_owned(format!("left {operator} right"))?;
    let result = expression.eval(context! { left, right })?;
    if result.as_str().is_some_and(|text| text.len() > MAX_TEXT_BYTES) {
        return Err(too_long());
    }
    Ok(result)
}

fn negate(value: &Value) -> Result<Value, Error> {
    match numbers::float(value) {
        // A subtraction would lose the sign of zero.
        Some(float) => Ok((-float).into()),
        None => operate(&0.into(), "-", value),
    }
}

/// The filters that take one number, for a long one.
fn of_number(filter: &str, value: &Value, options: &[Value]) -> Result<Value, Error> {
    match filter {
        "float" => rounded(value),
        "abs" if compare(value, "<", &0.into()) => negate(value),
        "round" if options.iter().any(|option| !option.is_number() || *option < 0.into()) => {
            Err(unsupported_options(filter))
        }
        _ => Ok(value.clone()),
    }
}

/// The filters that take a list, for one that holds a long integer.
fn of_list(filter: &str, mut items: Vec<Value>, options: &[Value]) -> Result<Value, Error> {
    if !options.is_empty() {
        return Err(unsupported_options(filter));
    }
    let is_ordered = |item: &Value| is_long(item) || (item.is_number() && compare(item, "==", item));
    if !items.iter().all(is_ordered) {
        return Err(invalid(format!("`{filter}` needs a list of numbers")));
    }
    let by_size = |left: &Value, right: &Value| order(left, right).unwrap_or(Ordering::Equal);
    match filter {
        "sum" => items.iter().try_fold(Value::from(0), |sum, item| operate(&sum, "+", item)),
        "min" => Ok(items.into_iter().min_by(by_size).unwrap_or_default()),
        "max" => Ok(items.into_iter().max_by(by_size).unwrap_or_default()),
        _ => {
            items.sort_by(by_size);
            Ok(items.into())
        }
    }
}

fn unsupported_options(filter: &str) -> Error {
    invalid(format!("`{filter}` does not take these arguments with an integer past 128 bits"))
}

/// Lets a template treat a long integer as the number that it is.
pub fn install(environment: &mut Environment) {
    environment.add_filter(OPERATE, operate);
    environment.add_filter(COMPARE_CHAIN, compare_chain);
    environment.add_filter(NEGATE, negate);
    install_filters(environment);

    environment.add_test("number", |value: &Value| is_long(value) || tests::is_number(value));
    environment.add_test("integer", |value: &Value| is_long(value) || tests::is_integer(value));
    environment.add_test("odd", |value: &Value| match long(value) {
        Some(long) => long.bit(0),
        None => tests::is_odd(value.clone()),
    });
    environment.add_test("even", |value: &Value| match long(value) {
        Some(long) => !long.bit(0),
        None => tests::is_even(value.clone()),
    });
    environment.add_test("divisibleby", |value: &Value, divisor: &Value| {
        operate(value, "%", divisor).map(|remainder| !remainder.is_true())
    });
    for (operator, names) in COMPARISONS {
        for name in names {
            environment.add_test(*name, move |left: &Value, right: &Value| compare(left, operator, right));
        }
    }
}

fn install_filters(environment: &mut Environment) {
    let of_numbers = [
        ("abs", Value::from_function(filters::abs)),
        ("float", Value::from_function(filters::float)),
        ("int", Value::from_function(filters::int)),
        ("round", Value::from_function(filters::round)),
    ];
    for (name, builtin) in of_numbers {
        environment.add_filter(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            match arguments.split_first() {
                Some((value, options)) if is_long(value) => of_number(name, value, options),
                _ => builtin.call(state, &arguments),
            }
        });
    }
    let of_lists = [
        ("max", Value::from_function(filters::max)),
        ("min", Value::from_function(filters::min)),
        ("sort", Value::from_function(filters::sort)),
        ("sum", Value::from_function(filters::sum)),
    ];
    for (name, builtin) in of_lists {
        environment.add_filter(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            if let Some((list, options)) = arguments.split_first()
                && list.len().is_some_and(|length| length <= FUEL as usize)
                && list.try_iter()?.any(|item| is_long(&item))
            {
                return of_list(name, list.try_iter()?.collect(), options);
            }
            builtin.call(state, &arguments)
        });
    }
}
