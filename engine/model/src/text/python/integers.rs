//! Operators, filters and tests that work on integers past 128 bits.
//!
//! Such an integer is a custom object, which minijinja's operators do not accept as a number. So for a request with
//! such an integer, a template's operators are [rewritten](super::rewrite) as calls of [`operate`].

use std::cmp::Ordering;
use std::sync::LazyLock;

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, context, filters, tests};
use num_bigint::{BigInt, Sign};

use super::big_integer::{MAX_BITS, as_big, is_big, to_value, too_many_digits};
use super::limits::{FUEL, MAX_TEXT_BYTES, invalid, too_long};
use super::numbers;

/// The names under which a template finds [`operate`], [`compare_chain`] and [`negate`].
pub const OPERATE: &str = "__operate";
pub const COMPARE_CHAIN: &str = "__compare_chain";
pub const NEGATE: &str = "__negate";

/// Each comparison, with the names that it has as a test.
const COMPARISONS: [(&str, &[&str]); 6] = [
    ("==", &["==", "eq", "equalto"]),
    ("!=", &["!=", "ne"]),
    ("<", &["<", "lt", "lessthan"]),
    ("<=", &["<=", "le"]),
    (">", &[">", "gt", "greaterthan"]),
    (">=", &[">=", "ge"]),
];

/// The value as an integer of any length. Python takes a boolean for one too.
fn as_integer(value: &Value) -> Option<BigInt> {
    match value.kind() {
        ValueKind::Bool => Some(u8::from(value.is_true()).into()),
        ValueKind::Number if value.is_integer() => value.to_string().parse().ok(),
        _ => as_big(value).cloned(),
    }
}

/// The nearest float for a big integer. Any other value stays as it is.
fn to_float(value: &Value) -> Result<Value, Error> {
    let Some(big) = as_big(value) else { return Ok(value.clone()) };
    match big.to_string().parse::<f64>() {
        Ok(float) if float.is_finite() => Ok(float.into()),
        _ => Err(invalid("an integer is too large for a float")),
    }
}

/// The exact order of two values. `None` for NaN, and for a big integer that is compared with something other than a
/// number.
fn order(left: &Value, right: &Value) -> Option<Ordering> {
    if !is_big(left) && !is_big(right) {
        return Some(left.cmp(right));
    }
    // A float's fraction cannot matter beside an integer of this length.
    let whole = |value: &Value| match numbers::as_float(value) {
        Some(float) if float.is_infinite() => Some(BigInt::from(float.signum() as i8) << MAX_BITS),
        Some(float) => format!("{float:.0}").parse().ok(),
        None => as_integer(value),
    };
    Some(whole(left)?.cmp(&whole(right)?))
}

fn compare(left: &Value, operator: &str, right: &Value) -> bool {
    match operator {
        "==" | "!=" if !is_big(left) && !is_big(right) => (left == right) == (operator == "=="),
        "==" => order(left, right).is_some_and(Ordering::is_eq),
        "!=" => order(left, right).is_none_or(Ordering::is_ne),
        "<" => order(left, right).is_some_and(Ordering::is_lt),
        "<=" => order(left, right).is_some_and(Ordering::is_le),
        ">" => order(left, right).is_some_and(Ordering::is_gt),
        _ => order(left, right).is_some_and(Ordering::is_ge),
    }
}

/// Evaluates a chain such as `a < b <= c`. In `rest`, operators and operands alternate.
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

/// Applies one of Jinja's arithmetic operators, or `~`.
pub fn operate(left: &Value, operator: &str, right: &Value) -> Result<Value, Error> {
    if operator == "~" {
        return operate_natively(numbers::printable(left)?, operator, numbers::printable(right)?);
    }
    if !is_big(left) && !is_big(right) {
        return operate_natively(left.clone(), operator, right.clone());
    }
    if let (Some(left), Some(right)) = (as_integer(left), as_integer(right))
        && let Some(result) = operate_exactly(left, operator, right)?
    {
        return to_value(result);
    }
    operate_natively(to_float(left)?, operator, to_float(right)?)
}

/// Computes with integers. Returns `None` where Python gives a float, or refuses to divide by zero.
fn operate_exactly(left: BigInt, operator: &str, right: BigInt) -> Result<Option<BigInt>, Error> {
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

/// Applies minijinja's own operator.
fn operate_natively(left: Value, operator: &str, right: Value) -> Result<Value, Error> {
    static PLAIN: LazyLock<Environment> = LazyLock::new(|| {
        let mut environment = Environment::empty();
        environment.set_fuel(Some(FUEL));
        environment
    });
    // A template can call this by its name, with any text, so the operator is checked before it is compiled.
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
    match numbers::as_float(value) {
        // A subtraction would lose the sign of zero.
        Some(float) => Ok((-float).into()),
        None => operate(&0.into(), "-", value),
    }
}

/// Applies a filter that takes one number to a big integer.
fn filter_number(filter: &str, value: &Value, options: &[Value]) -> Result<Value, Error> {
    match filter {
        "float" => to_float(value),
        "abs" if compare(value, "<", &0.into()) => negate(value),
        "round" if options.iter().any(|option| !option.is_number() || *option < 0.into()) => {
            Err(unsupported_options(filter))
        }
        _ => Ok(value.clone()),
    }
}

/// Applies a filter that takes a list to one that holds a big integer.
fn filter_list(filter: &str, mut items: Vec<Value>, options: &[Value]) -> Result<Value, Error> {
    if !options.is_empty() {
        return Err(unsupported_options(filter));
    }
    let is_ordered = |item: &Value| is_big(item) || (item.is_number() && compare(item, "==", item));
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

/// Whether a list filter would compare a big integer of this item: the item itself, an element of it, or the attribute
/// that the options name.
fn is_ordered_by_big(item: &Value, options: &[Value]) -> bool {
    let attribute = options.last().and_then(|keywords| keywords.get_attr("attribute").ok());
    match attribute {
        Some(paths) if !paths.is_undefined() && !paths.is_none() => {
            paths.to_string().split(',').any(|path| holds_big(&value_at(item, path.trim())))
        }
        _ => holds_big(item),
    }
}

/// Lists are compared element by element.
fn holds_big(value: &Value) -> bool {
    if value.kind() == ValueKind::Seq {
        return value.try_iter().is_ok_and(|mut elements| elements.any(|element| is_big(&element)));
    }
    is_big(value)
}

/// Follows a path such as `function.arguments.0`.
fn value_at(item: &Value, path: &str) -> Value {
    let mut value = item.clone();
    for step in path.split('.') {
        let key = step.parse::<usize>().map_or(Value::from(step), Value::from);
        value = value.get_item(&key).unwrap_or_default();
    }
    value
}

fn unsupported_options(filter: &str) -> Error {
    invalid(format!("`{filter}` does not take these arguments with an integer past 128 bits"))
}

/// Lets a template treat a big integer as the number that it is.
pub fn install(environment: &mut Environment) {
    environment.add_filter(OPERATE, operate);
    environment.add_filter(COMPARE_CHAIN, compare_chain);
    environment.add_filter(NEGATE, negate);
    install_filters(environment);

    environment.add_test("number", |value: &Value| is_big(value) || tests::is_number(value));
    environment.add_test("integer", |value: &Value| is_big(value) || tests::is_integer(value));
    environment.add_test("odd", |value: &Value| match as_big(value) {
        Some(big) => big.bit(0),
        None => tests::is_odd(value.clone()),
    });
    environment.add_test("even", |value: &Value| match as_big(value) {
        Some(big) => !big.bit(0),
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

/// Replaces the filters for numbers with ones that call minijinja's unless they meet a big integer.
fn install_filters(environment: &mut Environment) {
    let number_filters = [
        ("abs", Value::from_function(filters::abs)),
        ("float", Value::from_function(filters::float)),
        ("int", Value::from_function(filters::int)),
        ("round", Value::from_function(filters::round)),
    ];
    for (name, builtin) in number_filters {
        environment.add_filter(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            match arguments.split_first() {
                Some((value, options)) if is_big(value) => filter_number(name, value, options),
                _ => builtin.call(state, &arguments),
            }
        });
    }
    let list_filters = [
        ("max", Value::from_function(filters::max)),
        ("min", Value::from_function(filters::min)),
        ("sort", Value::from_function(filters::sort)),
        ("sum", Value::from_function(filters::sum)),
    ];
    for (name, builtin) in list_filters {
        environment.add_filter(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            if let Some((list, options)) = arguments.split_first()
                && list.len().is_some_and(|length| length <= FUEL as usize)
                && list.try_iter()?.any(|item| is_ordered_by_big(&item, options))
            {
                return filter_list(name, list.try_iter()?.collect(), options);
            }
            builtin.call(state, &arguments)
        });
    }
}
