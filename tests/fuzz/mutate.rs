//! Changes that keep JSON whole, and so get past its parser.

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use serde_json::{Value, json};

/// `donors` are other documents, whose parts may take the same places here.
pub fn json(value: &mut Value, donors: &[&Value], random: &mut StdRng) {
    match donors.choose(random).filter(|_| random.random_bool(0.3)) {
        Some(donor) => graft(value, donor, random),
        None => change(value, random),
    }
}

fn graft(value: &mut Value, donor: &Value, random: &mut StdRng) {
    let Some((key, part)) = donor.as_object().and_then(|pairs| pairs.iter().choose(random)) else {
        return value.clone_from(donor);
    };
    if !value.is_object() {
        *value = json!({});
    }
    if random.random_bool(0.5) { value[key] = part.clone() } else { graft(&mut value[key], part, random) }
}

fn change(value: &mut Value, random: &mut StdRng) {
    let choice = random.random_range(0..16);
    match value {
        Value::Object(pairs) if !pairs.is_empty() && choice > 0 => {
            let key = pairs.keys().choose(random).unwrap().clone();
            if choice < 3 { _ = pairs.remove(&key) } else { change(&mut pairs[&key], random) }
        }
        Value::Array(items) if !items.is_empty() && choice > 0 => {
            let at = random.random_range(0..items.len());
            match choice {
                1..3 => _ = items.remove(at),
                3..5 => items.push(items[at].clone()),
                _ => change(&mut items[at], random),
            }
        }
        Value::Number(_) if choice > 3 => *value = number(random),
        Value::Bool(switch) if choice > 3 => *switch = !*switch,
        Value::String(text) if choice > 3 => {
            let (mut bytes, size) = (text.clone().into_bytes(), text.len());
            bytes.resize(size + 32, 0);
            let size = libfuzzer_sys::fuzzer_mutate(&mut bytes, size, size + 32);
            *text = String::from_utf8_lossy(&bytes[..size]).into();
        }
        _ => {
            let odd = [
                json!(null),
                json!(""),
                json!("é🙂\0"),
                json!([]),
                json!({}),
                json!([value]),
                json!(true),
                number(random),
            ];
            value.clone_from(odd.choose(random).unwrap());
        }
    }
}

fn number(random: &mut StdRng) -> Value {
    match random.random_range(0..4) {
        0 | 1 => random.random_range(-1..10).into(),
        2 => ((u64::MAX >> random.random_range(0..64)).wrapping_add(random.random_range(0..2))).into(),
        _ => (*[0.5, -0.5, 1e-300, 1e-40, 1e30, 1e300, -1e300].choose(random).unwrap()).into(),
    }
}
