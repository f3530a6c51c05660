//! Writes one of the SQL tables as a Parquet file.

use crate::tables::{Cell, Data, Table, Type};
use anyhow::Result;
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType, Int64Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use rustc_hash::FxHashMap;
use std::io::Write;
use std::sync::Arc;

/// A row group is held in memory until it is written.
const GROUP_ROWS: usize = 1 << 17;

/// One column of a row group. It uses `integers` or `texts`, as its type says.
#[derive(Default, Clone)]
struct Values {
    /// 1 for a value and 0 for NULL.
    levels: Vec<i16>,
    integers: Vec<i64>,
    texts: Vec<ByteArray>,
}

/// Gives the number of rows.
pub(crate) fn write(table: &dyn Table, data: &Data, out: &mut (dyn Write + Send)) -> Result<u64> {
    let headings = table.headings();
    let fields = headings.iter().map(|heading| match heading.kind {
        Type::Integer => format!("OPTIONAL INT64 {};", heading.name),
        Type::Text => format!("OPTIONAL BYTE_ARRAY {} (STRING);", heading.name),
    });
    let schema = format!("message {} {{ {} }}", table.name(), fields.collect::<String>());
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut file =
        SerializedFileWriter::new(out, Arc::new(parse_message_type(&schema)?), properties.into())?;

    let (mut cursor, mut total) = (table.scan(data, 0..=u64::MAX), 0);
    loop {
        let mut columns = vec![Values::default(); headings.len()];
        // Most text repeats, and a `ByteArray` is shared when cloned.
        let mut shared: FxHashMap<String, ByteArray> = FxHashMap::default();
        let mut rows = 0;
        while rows < GROUP_ROWS && cursor.advance()? {
            rows += 1;
            for (index, column) in columns.iter_mut().enumerate() {
                let cell = cursor.cell(index);
                column.levels.push((cell != Cell::Null).into());
                match cell {
                    Cell::Null => {}
                    Cell::Integer(number) => column.integers.push(number),
                    Cell::Text(text) => column.texts.push(match shared.get(text) {
                        Some(bytes) => bytes.clone(),
                        None => shared.entry(text.into()).or_insert(text.into()).clone(),
                    }),
                }
            }
        }
        if rows == 0 {
            file.close()?;
            return Ok(total);
        }
        total += rows as u64;

        let mut group = file.next_row_group()?;
        for (Values { levels, integers, texts }, heading) in columns.iter().zip(&headings) {
            let Some(mut out) = group.next_column()? else { break };
            match heading.kind {
                Type::Integer => out.typed::<Int64Type>().write_batch(integers, Some(levels), None),
                Type::Text => out.typed::<ByteArrayType>().write_batch(texts, Some(levels), None),
            }?;
            out.close()?;
        }
        group.close()?;
    }
}
