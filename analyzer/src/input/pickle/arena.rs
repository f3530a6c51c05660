//! A pickle's values, in flat tables. Equal strings, equal lists and equal sets of dictionary keys
//! are stored once, which is most of a snapshot. Cycles are harmless: nothing here recurses.

use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;

/// A dictionary's keys past this many are not searched, which keeps a lookup's cost constant.
const MAX_FIELDS: usize = 128;

/// A tag in the low three bits, and a small number or a table index above them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Value(u32);

const SMALL: u32 = 0;
const WIDE: u32 = 1;
const FLOAT: u32 = 2;
const TEXT: u32 = 3;
const CONTAINER: u32 = 4;
const OTHER: u32 = 5;

impl Value {
    /// `None`, and data that no snapshot needs: bytes and integers beyond 64 bits.
    pub const NONE: Self = Self(OTHER);

    /// The limit on memory keeps every index below 2^29.
    fn new(tag: u32, index: usize) -> Self {
        Self((index as u32) << 3 | tag)
    }

    pub(super) fn small(number: u16) -> Self {
        Self::new(SMALL, number.into())
    }

    fn index(self, tag: u32) -> Option<usize> {
        (self.0 & 7 == tag).then_some(self.0 as usize >> 3)
    }
}

/// A run of `Pickle::items`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Run {
    start: u32,
    len: u32,
}

/// Most containers are filled in one step. The others move to a vector of their own.
#[derive(Debug, Clone, Copy)]
enum Container {
    List(Run),
    Dict { shape: u32, values: u32 },
    GrownList(u32),
    GrownDict(u32),
}

#[derive(Debug)]
pub(crate) struct Pickle {
    pub root: Value,
    wide: Vec<u64>,
    texts: Vec<Box<str>>,
    text_ids: FxHashMap<Box<[u8]>, Value>,
    containers: Vec<Container>,
    items: Vec<Value>,
    runs: FxHashMap<u64, Run>,
    /// The key lists of dictionaries. The first is empty.
    shapes: Vec<Run>,
    shape_ids: FxHashMap<Run, u32>,
    last_shape: u32,
    grown: Vec<Vec<Value>>,
    loose_bytes: usize,
    list_items: u64,
    scratch: Vec<Value>,
}

/// A dictionary.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    keys: &'a [Value],
    values: &'a [Value],
}

impl Record<'_> {
    pub fn entries(&self) -> impl Iterator<Item = (Value, Value)> {
        self.keys.iter().copied().zip(self.values.iter().copied())
    }

    /// `key` comes from [`Pickle::key`]. A missing field reads as `None` does.
    #[inline]
    pub fn get(&self, key: Option<Value>) -> Value {
        let found = key.and_then(|key| self.keys.iter().take(MAX_FIELDS).rposition(|&k| k == key));
        found.map_or(Value::NONE, |index| self.values[index])
    }
}

impl Pickle {
    /// The value of a string, if the pickle holds it.
    pub fn key(&self, text: &str) -> Option<Value> {
        self.text_ids.get(text.as_bytes()).copied()
    }

    /// An integer or boolean. A negative one comes in two's complement.
    #[inline]
    pub fn integer(&self, value: Value) -> Option<u64> {
        value.index(SMALL).map(|small| small as u64).or_else(|| Some(self.wide[value.index(WIDE)?]))
    }

    pub fn float(&self, value: Value) -> Option<f64> {
        Some(f64::from_bits(self.wide[value.index(FLOAT)?]))
    }

    pub fn text(&self, value: Value) -> Option<&str> {
        Some(&self.texts[value.index(TEXT)?])
    }

    /// A list, tuple or set. Two with the same address and length are equal.
    #[inline]
    pub fn list(&self, value: Value) -> Option<&[Value]> {
        match self.containers[value.index(CONTAINER)?] {
            Container::List(run) => Some(self.run(run)),
            Container::GrownList(index) => Some(&self.grown[index as usize]),
            _ => None,
        }
    }

    #[inline]
    pub fn record(&self, value: Value) -> Option<Record<'_>> {
        match self.containers[value.index(CONTAINER)?] {
            Container::Dict { shape, values } => {
                let keys = self.shapes[shape as usize];
                let values = self.run(Run { start: values, len: keys.len });
                Some(Record { keys: self.run(keys), values })
            }
            Container::GrownDict(index) => {
                let index = index as usize;
                Some(Record { keys: &self.grown[index], values: &self.grown[index + 1] })
            }
            _ => None,
        }
    }

    /// The lengths of all lists, summed: a walk that meets more items is going over shared ones.
    pub fn list_items(&self) -> u64 {
        self.list_items
    }

    fn run(&self, run: Run) -> &[Value] {
        &self.items[run.start as usize..][..run.len as usize]
    }
}

/// Building.
impl Pickle {
    pub(super) fn new() -> Self {
        Self {
            root: Value::NONE,
            wide: Vec::new(),
            texts: Vec::new(),
            text_ids: FxHashMap::default(),
            containers: Vec::new(),
            items: Vec::new(),
            runs: FxHashMap::default(),
            shapes: vec![Run::default()],
            shape_ids: FxHashMap::default(),
            last_shape: 0,
            grown: Vec::new(),
            loose_bytes: 0,
            list_items: 0,
            scratch: Vec::new(),
        }
    }

    pub(super) fn memory_bytes(&self) -> usize {
        size_of_val(&*self.wide)
            + size_of_val(&*self.containers)
            + size_of_val(&*self.items)
            + (self.runs.len() + self.shapes.len() + self.grown.len()) * 48
            + self.loose_bytes
    }

    #[inline]
    pub(super) fn new_integer(&mut self, number: u64) -> Value {
        if number < 1 << 29 {
            return Value::new(SMALL, number as usize);
        }
        self.wide.push(number);
        Value::new(WIDE, self.wide.len() - 1)
    }

    pub(super) fn new_float(&mut self, bits: u64) -> Value {
        self.wide.push(bits);
        Value::new(FLOAT, self.wide.len() - 1)
    }

    pub(super) fn new_text(&mut self, bytes: &[u8]) -> Value {
        if let Some(&value) = self.text_ids.get(bytes) {
            return value;
        }
        let (value, text) = (Value::new(TEXT, self.texts.len()), String::from_utf8_lossy(bytes));
        self.loose_bytes += bytes.len() + text.len() + 128;
        self.texts.push(text.into());
        self.text_ids.insert(bytes.into(), value);
        value
    }

    pub(super) fn new_list(&mut self) -> Value {
        self.containers.push(Container::List(Run::default()));
        Value::new(CONTAINER, self.containers.len() - 1)
    }

    pub(super) fn new_dict(&mut self) -> Value {
        self.containers.push(Container::Dict { shape: 0, values: 0 });
        Value::new(CONTAINER, self.containers.len() - 1)
    }

    /// `None` if `list` is not one.
    pub(super) fn extend(&mut self, list: Value, items: &[Value]) -> Option<()> {
        let index = list.index(CONTAINER)?;
        self.list_items += items.len() as u64;
        self.containers[index] = match self.containers[index] {
            Container::List(Run { len: 0, .. }) => Container::List(self.share(items)),
            Container::List(run) => {
                Container::GrownList(self.grow([self.run(run), items].concat()))
            }
            Container::GrownList(grown) => {
                self.loose_bytes += size_of_val(items);
                self.grown[grown as usize].extend(items);
                return Some(());
            }
            _ => return None,
        };
        Some(())
    }

    /// Takes keys and values in turn. `None` if `dict` is not one, or a value is missing.
    pub(super) fn update(&mut self, dict: Value, pairs: &[Value]) -> Option<()> {
        let index = dict.index(CONTAINER)?;
        let (pairs, []) = pairs.as_chunks::<2>() else { return None };
        let grown = match self.containers[index] {
            Container::Dict { shape: 0, .. } => {
                let (shape, values) = (self.shape(pairs), self.items.len() as u32);
                self.items.extend(pairs.iter().map(|[_, value]| value));
                self.containers[index] = Container::Dict { shape, values };
                return Some(());
            }
            Container::Dict { .. } => {
                let record = self.record(dict)?;
                let (keys, values) = (record.keys.to_vec(), record.values.to_vec());
                let grown = self.grow(keys);
                self.grow(values);
                self.containers[index] = Container::GrownDict(grown);
                grown as usize
            }
            Container::GrownDict(grown) => grown as usize,
            _ => return None,
        };
        self.loose_bytes += size_of_val(pairs);
        self.grown[grown].extend(pairs.iter().map(|[key, _]| key));
        self.grown[grown + 1].extend(pairs.iter().map(|[_, value]| value));
        Some(())
    }

    fn shape(&mut self, pairs: &[[Value; 2]]) -> u32 {
        let last = self.run(self.shapes[self.last_shape as usize]);
        if last.len() != pairs.len() || last.iter().zip(pairs).any(|(a, [b, _])| a != b) {
            let mut keys = std::mem::take(&mut self.scratch);
            keys.clear();
            keys.extend(pairs.iter().map(|[key, _]| key));
            let run = self.share(&keys);
            self.scratch = keys;
            self.last_shape = *self.shape_ids.entry(run).or_insert_with(|| {
                self.shapes.push(run);
                self.shapes.len() as u32 - 1
            });
        }
        self.last_shape
    }

    fn share(&mut self, items: &[Value]) -> Run {
        let hash = FxBuildHasher.hash_one(items);
        if let Some(&run) = self.runs.get(&hash)
            && self.run(run) == items
        {
            return run;
        }
        let run = Run { start: self.items.len() as u32, len: items.len() as u32 };
        self.items.extend(items);
        self.runs.insert(hash, run);
        run
    }

    fn grow(&mut self, items: Vec<Value>) -> u32 {
        self.loose_bytes += size_of_val(&*items);
        self.grown.push(items);
        self.grown.len() as u32 - 1
    }
}
