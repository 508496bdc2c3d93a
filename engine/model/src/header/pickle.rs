//! Reads a pickle as data. Nothing that it names is ever called: a call stays a record of its name and arguments.

use std::collections::HashMap;

use super::cursor::Cursor;

/// A tensor takes about 25.
const MAX_STEPS: usize = 1 << 21;

/// An index into [`Pickle::values`]. Values that are used twice are not copied, so no pickle can blow up.
pub type Id = usize;

pub enum Value {
    Other,
    Integer(i64),
    Text(String),
    /// `module.name`
    Global(String),
    /// Of a tuple or a list.
    Items(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Call(Id, Id),
    /// Something that is stored outside the pickle.
    Persistent(Id),
}

#[derive(Default)]
pub struct Pickle {
    pub values: Vec<Value>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

fn broken() -> String {
    "its pickle is damaged".into()
}

impl Pickle {
    /// With the id of the pickled value.
    pub fn read(cursor: &mut Cursor) -> Result<(Self, Id), String> {
        let mut pickle = Self::default();
        for _ in 0..MAX_STEPS {
            match cursor.number(1)? as u8 {
                b'.' => return pickle.pop().map(|root| (pickle, root)),
                code => pickle.step(code, cursor)?,
            }
        }
        Err(format!("its pickle has more than the limit of {MAX_STEPS} steps"))
    }

    fn step(&mut self, code: u8, cursor: &mut Cursor) -> Result<(), String> {
        let value = match code {
            // The protocol, and a frame.
            0x80 => return cursor.take(1).map(drop),
            0x95 => return cursor.take(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'q' | b'r' | 0x94 => {
                let key =
                    if code == 0x94 { self.memo.len() as u64 } else { cursor.number(width(code == b'q'))? };
                self.memo.insert(key, *self.stack.last().ok_or_else(broken)?);
                return Ok(());
            }
            b'h' | b'j' => {
                self.stack.push(*self.memo.get(&cursor.number(width(code == b'h'))?).ok_or_else(broken)?);
                return Ok(());
            }
            // An object's state says nothing about tensors.
            b'b' => return self.pop().map(drop),
            b'a' => return self.last(1).and_then(|items| self.extend(items)),
            b's' => return self.last(2).and_then(|items| self.extend(items)),
            b'e' | b'u' => return self.marked().and_then(|items| self.extend(items)),
            b'N' | 0x88 | 0x89 => Value::Other,
            b'G' => cursor.take(8).map(|_| Value::Other)?,
            b'K' => Value::Integer(cursor.number(1)? as i64),
            b'M' => Value::Integer(cursor.number(2)? as i64),
            b'J' => Value::Integer((cursor.number(4)? as i32).into()),
            0x8a => {
                let length = cursor.number(1)?;
                Value::Integer(cursor.number(length)? as i64)
            }
            0x8c | b'U' | b'C' => Value::Text(cursor.text(1)?),
            b'X' | b'T' | b'B' => Value::Text(cursor.text(4)?),
            b')' | b']' => Value::Items(Vec::new()),
            0x85..=0x87 => Value::Items(self.last(usize::from(code - 0x84))?),
            b't' => Value::Items(self.marked()?),
            b'}' => Value::Dict(Vec::new()),
            b'c' => Value::Global(format!("{:.100}.{:.100}", cursor.line()?, cursor.line()?)),
            0x93 => {
                let (name, module) = (self.pop()?, self.pop()?);
                let (module, name) = self.text(module).zip(self.text(name)).ok_or_else(broken)?;
                Value::Global(format!("{module:.100}.{name:.100}"))
            }
            b'R' | 0x81 => {
                let (arguments, function) = (self.pop()?, self.pop()?);
                match self.global(function) {
                    Some("collections.OrderedDict") => Value::Dict(Vec::new()),
                    _ => Value::Call(function, arguments),
                }
            }
            b'Q' => Value::Persistent(self.pop()?),
            _ => {
                return Err(format!(
                    "its pickle has the instruction {code:#04x}, which no table of tensors needs"
                ));
            }
        };
        self.stack.push(self.values.len());
        self.values.push(value);
        Ok(())
    }

    fn pop(&mut self) -> Result<Id, String> {
        self.stack.pop().ok_or_else(broken)
    }

    fn last(&mut self, count: usize) -> Result<Vec<Id>, String> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(broken)?))
    }

    fn marked(&mut self) -> Result<Vec<Id>, String> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.last(count.ok_or_else(broken)?)
    }

    fn extend(&mut self, more: Vec<Id>) -> Result<(), String> {
        match self.stack.last().map(|top| &mut self.values[*top]) {
            Some(Value::Items(items) | Value::Dict(items)) => items.extend(more),
            _ => return Err(broken()),
        }
        Ok(())
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Value::Text(text) = &self.values[id] { Some(text) } else { None }
    }

    pub fn global(&self, id: Id) -> Option<&str> {
        if let Value::Global(name) = &self.values[id] { Some(name) } else { None }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        if let Value::Integer(number) = self.values[id] { number.try_into().ok() } else { None }
    }

    pub fn items(&self, id: Id) -> Option<&[Id]> {
        if let Value::Items(items) = &self.values[id] { Some(items) } else { None }
    }
}

fn width(is_short: bool) -> u64 {
    if is_short { 1 } else { 4 }
}
