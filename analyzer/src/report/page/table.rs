//! Tables of whole numbers, written as columns of differences, which compress far better than rows.

use serde::{Serialize, Serializer};

/// A figure that is unknown, or something that never happened.
const NONE: i64 = -1;

#[derive(Default, Serialize)]
#[serde(transparent)]
pub(super) struct Column {
    differences: Vec<i64>,
    #[serde(skip)]
    last: i64,
}

impl Column {
    pub fn push(&mut self, value: i64) {
        self.differences.push(value.wrapping_sub(self.last));
        self.last = value;
    }
}

impl FromIterator<i64> for Column {
    fn from_iter<I: IntoIterator<Item = i64>>(values: I) -> Self {
        let mut column = Self::default();
        values.into_iter().for_each(|value| column.push(value));
        column
    }
}

pub(super) struct Table(Vec<(&'static str, Column)>);

impl Table {
    pub fn new<const N: usize>(
        names: [&'static str; N],
        rows: impl IntoIterator<Item = [i64; N]>,
    ) -> Self {
        let mut columns = Vec::from(names.map(|name| (name, Column::default())));
        for row in rows {
            columns.iter_mut().zip(row).for_each(|((_, column), value)| column.push(value));
        }
        Self(columns)
    }
}

impl Serialize for Table {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, column)| (name, column)))
    }
}

pub(super) fn cell(value: impl TryInto<i64>) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

pub(super) fn optional(value: Option<impl TryInto<i64>>) -> i64 {
    value.map_or(NONE, cell)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_columns_of_differences() {
        let table = Table::new(["at", "freed"], [[10, 12], [11, optional(None::<u64>)], [15, 20]]);
        let json = serde_json::to_string(&table).unwrap();
        assert_eq!(json, r#"{"at":[10,1,4],"freed":[12,-13,21]}"#);
    }
}
