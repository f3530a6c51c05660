//! The words and numbers of a settings string, read as loosely as PyTorch reads them.

use super::version::Version;

/// A cursor over a settings string. Errors complete the sentence "The setting ...".
/// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDAAllocatorConfig.cpp#L45-L65>
#[derive(Debug, Clone)]
pub(super) struct Tokens {
    /// Last token first.
    rest: Vec<String>,
    /// The parser of 2.10 and later, which takes any token as a separator and has wider integers.
    rewritten: bool,
}

impl Tokens {
    pub(super) fn new(text: &str, version: Version) -> Self {
        let rewritten = version >= Version::v2(10);
        let mut rest = vec![String::new()];
        for c in text.chars().filter(|&c| c != ' ' && !(rewritten && c.is_ascii_whitespace())) {
            match rest.last_mut() {
                Some(word) if !matches!(c, ',' | ':' | '[' | ']') => word.push(c),
                _ => rest.extend([c.to_string(), String::new()]),
            }
        }
        rest.retain(|token| !token.is_empty());
        rest.reverse();
        Self { rest, rewritten }
    }

    pub(super) fn take(&mut self) -> Option<String> {
        self.rest.pop()
    }

    pub(super) fn peek(&self) -> Option<&str> {
        self.rest.last().map(String::as_str)
    }

    /// Takes the next token if it is `token`.
    pub(super) fn skip(&mut self, token: &str) -> bool {
        self.rest.pop_if(|next| next == token).is_some()
    }

    pub(super) fn separator(&mut self, wanted: &str) -> Result<(), String> {
        match self.take() {
            Some(found) if found == wanted || self.rewritten => Ok(()),
            Some(found) => Err(format!("has {found:?} where '{wanted}' belongs")),
            None => Err(format!("needs a '{wanted}' and a value")),
        }
    }

    pub(super) fn end_of_value(&mut self) -> Result<(), String> {
        if self.rest.is_empty() { Ok(()) } else { self.separator(",") }
    }

    pub(super) fn value(&mut self) -> Result<String, String> {
        self.take().ok_or_else(|| "lacks a value".to_owned())
    }

    /// Passes over one value or one list.
    pub(super) fn skip_value(&mut self) -> Result<(), String> {
        if self.value()? == "[" {
            while self.value()? != "]" {}
        }
        Ok(())
    }

    pub(super) fn boolean(&mut self) -> Result<bool, String> {
        match self.value()?.as_str() {
            "True" => Ok(true),
            "False" => Ok(false),
            other => Err(format!("must be True or False, not {other:?}")),
        }
    }

    /// Like C++'s `stoi` and `stoull`: `128MB` is 128, and a negative number wraps.
    pub(super) fn integer(&mut self) -> Result<u64, String> {
        let text = self.value()?;
        let limit = if self.rewritten { u64::MAX as u128 } else { i32::MAX as u128 };
        match leading::<i128>(&text) {
            Some(value) if value.unsigned_abs() <= limit => Ok(value as u64),
            _ => Err(format!("must be a whole number up to {limit}, not {text:?}")),
        }
    }

    pub(super) fn real(&mut self) -> Result<f64, String> {
        let text = self.value()?;
        leading(&text).ok_or_else(|| format!("must be a number, not {text:?}"))
    }
}

/// The `name:value` entries of a settings string.
pub(crate) fn entries(text: &str) -> impl Iterator<Item = &str> {
    let mut in_list = false;
    let ends_entry = move |c| {
        in_list = c == '[' || (in_list && c != ']');
        c == ',' && !in_list
    };
    text.split(ends_entry).map(str::trim).filter(|entry| !entry.is_empty())
}

/// The number that `text` begins with.
fn leading<T: std::str::FromStr>(text: &str) -> Option<T> {
    const LONGEST: usize = 64;
    let text = text.trim_start();
    (1..=text.len().min(LONGEST)).rev().find_map(|end| text.get(..end)?.parse().ok())
}
