//! Runs read-only SQL over recordings, with SQLite.

#[cfg(test)]
mod tests;
mod vtab;

use crate::input::recording::Recording;
use crate::tables::{Data, Heading, TABLES, Table, Type};
use anyhow::{Result, anyhow};
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::limits::Limit;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The most text in one bounded answer, and in one value on the way to it. A function cannot be
/// interrupted, so short values are also what keeps a query within its time.
const BOUNDED_BYTES: usize = 256 << 10;
/// Sorts and joins spill to a file long before this, so only a runaway query meets it.
const MAX_HEAP_BYTES: u64 = 1 << 30;
/// Matching takes the pattern's length times the text's, and cannot be interrupted either.
const BOUNDED_PATTERN_BYTES: i32 = 500;
/// One of SQLite's instructions may run such a function, so the clock is read often.
const INSTRUCTIONS_BETWEEN_CHECKS: i32 = 16;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Bounds {
    pub rows: usize,
    pub time: Duration,
}

#[derive(Debug, Default, serde::Serialize)]
pub(crate) struct Rows {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Value>>,
    /// There were more rows than the bounds allow.
    pub truncated: bool,
    /// Losses in the part of the capture that was read, as whole sentences.
    pub warnings: Vec<String>,
}

/// The tables as SQL, with what each column means.
pub(crate) fn schema() -> String {
    let described = TABLES.map(|table| format!("-- {}\n{};\n", table.about(), declaration(table)));
    described.join("\n")
}

fn declaration(table: &dyn Table) -> String {
    let headings = table.headings();
    let mut text = format!("CREATE TABLE {} (\n", table.name());
    for (index, heading) in headings.iter().enumerate() {
        let kind = if heading.kind == Type::Integer { "INTEGER" } else { "TEXT" };
        let comma = if index + 1 < headings.len() { "," } else { "" };
        let column = format!("{} {kind}{comma}", heading.name);
        text += &format!("  {column:<21}-- {}\n", heading.about);
    }
    text + ")"
}

/// Runs one statement, and gives as much of its answer as `bounds` allow.
pub(crate) fn query(recordings: &[Recording], sql: &str, bounds: Bounds) -> Result<Rows> {
    let query = Query::prepare(recordings, sql, Some(bounds.time))?;
    let (mut answer, mut bytes) = (Rows::default(), 0);
    query.run(|row| {
        bytes += row.iter().map(|value| value.as_str().map_or(8, str::len)).sum::<usize>();
        answer.truncated = answer.rows.len() == bounds.rows || bytes > BOUNDED_BYTES;
        if !answer.truncated {
            answer.rows.push(row);
        }
        Ok(!answer.truncated)
    })?;
    Ok(Rows { warnings: query.warnings(), columns: query.columns, ..answer })
}

/// Each as its table and its name.
type ColumnsRead = BTreeSet<(String, String)>;

/// A statement that is known to be valid and to only read.
pub(crate) struct Query<'a> {
    /// All different, so that they can be the keys of an object.
    pub columns: Vec<String>,
    db: Connection,
    data: Arc<Data>,
    sql: &'a str,
}

impl<'a> Query<'a> {
    pub fn prepare(recordings: &[Recording], sql: &'a str, time: Option<Duration>) -> Result<Self> {
        let deadline = time.and_then(|time| Instant::now().checked_add(time));
        let data = Arc::new(Data::new(recordings, deadline));
        let mut db = Connection::open_in_memory()?;
        for table in TABLES {
            vtab::create(&db, table, &data)?;
        }
        db.execute_batch(&format!("PRAGMA hard_heap_limit = {MAX_HEAP_BYTES}"))?;
        db.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
        if time.is_some() {
            db.set_limit(Limit::SQLITE_LIMIT_LENGTH, BOUNDED_BYTES as i32)?;
            db.set_limit(Limit::SQLITE_LIMIT_LIKE_PATTERN_LENGTH, BOUNDED_PATTERN_BYTES)?;
            let data = data.clone();
            db.progress_handler(
                INSTRUCTIONS_BETWEEN_CHECKS,
                Some(move || data.check_time().is_err()),
            )?;
        }
        let mut query = Self { columns: Vec::new(), db, data, sql };
        query.plan().map_err(|error| query.explain(error))?;
        Ok(query)
    }

    /// Gives each row to `take`, until that returns false.
    pub fn run(&self, mut take: impl FnMut(Vec<Value>) -> Result<bool>) -> Result<()> {
        let mut statement = self.db.prepare(self.sql).map_err(|error| self.explain(error))?;
        let mut rows = statement.query([]).map_err(|error| self.explain(error))?;
        while let Some(row) = rows.next().map_err(|error| self.explain(error))? {
            let values = (0..self.columns.len()).map(|column| row.get_ref(column).map(json));
            if !take(values.collect::<rusqlite::Result<_>>()?)? {
                break;
            }
        }
        Ok(())
    }

    pub fn warnings(&self) -> Vec<String> {
        self.data.warnings()
    }

    /// SQLite cannot index a virtual table, and would read one again for each row of a join. Such
    /// tables are copied into temporary ones first, smallest first, until the rest can stream.
    fn plan(&mut self) -> rusqlite::Result<()> {
        let read = self.guard()?;
        let statement = self.db.prepare(self.sql)?;
        if !statement.readonly() {
            return Err(rusqlite::Error::InvalidQuery);
        }
        for name in statement.column_names() {
            let numbered = (2..).map(|number| format!("{name}_{number}"));
            let mut names = std::iter::once(name.to_owned()).chain(numbered);
            self.columns.extend(names.find(|name| !self.columns.contains(name)));
        }
        drop(statement);
        let read = read.lock().map(|read| read.clone()).unwrap_or_default();
        let was_read = |table: &&&dyn Table| read.iter().any(|(name, _)| name == table.name());
        for table in TABLES.iter().rev().filter(was_read) {
            if !self.rescans() {
                break;
            }
            let (name, columns) = (table.name(), self.copied_columns(*table, &read));
            self.db.authorizer(None::<fn(AuthContext) -> Authorization>)?;
            self.db.execute_batch(&format!(
                "CREATE TEMP TABLE {name} AS SELECT {columns} FROM {name}"
            ))?;
            self.guard()?;
        }
        Ok(())
    }

    /// A costly column is left empty unless the query may need it. SQLite does not tell of those
    /// that `USING` or `NATURAL` compare, so the query's text is searched too.
    fn copied_columns(&self, table: &dyn Table, read: &ColumnsRead) -> String {
        let text = self.sql.to_lowercase();
        let column = |Heading { name, costly, .. }| {
            let needed = read.contains(&(table.name().into(), name.into()))
                || [name, "natural"].iter().any(|word| text.contains(word));
            if costly && !needed { format!("NULL AS {name}") } else { name.into() }
        };
        table.headings().into_iter().map(column).collect::<Vec<String>>().join(", ")
    }

    /// Forbids everything but reading, and notes which columns are read.
    fn guard(&mut self) -> rusqlite::Result<Arc<Mutex<ColumnsRead>>> {
        let read = Arc::new(Mutex::new(BTreeSet::new()));
        let noted = read.clone();
        self.db.authorizer(Some(move |context: AuthContext| match context.action {
            AuthAction::Read { table_name, column_name } => {
                let _ = noted.lock().map(|mut read| {
                    read.insert((table_name.to_lowercase(), column_name.to_lowercase()))
                });
                Authorization::Allow
            }
            AuthAction::Function { function_name: "load_extension" | "fts3_tokenizer" } => {
                Authorization::Deny
            }
            AuthAction::Select | AuthAction::Recursive | AuthAction::Function { .. } => {
                Authorization::Allow
            }
            AuthAction::Pragma { pragma_name: "table_info" | "table_list", .. } => {
                Authorization::Allow
            }
            _ => Authorization::Deny,
        }))?;
        Ok(read)
    }

    /// Whether the plan has one of our tables in an inner loop.
    fn rescans(&self) -> bool {
        let steps =
            self.db.prepare(&format!("EXPLAIN QUERY PLAN {}", self.sql)).and_then(|mut s| {
                s.query_map([], |row| Ok((row.get(0)?, row.get(1)?, row.get(3)?)))?.collect()
            });
        let steps: Vec<(i64, i64, String)> = steps.unwrap_or_default();
        // The steps whose further children run more than once.
        let mut repeated = BTreeSet::new();
        // A subquery that runs as a co-routine starts over for each scan, as our tables do.
        let (mut subqueries, mut streaming) = (BTreeMap::new(), BTreeSet::new());
        for (id, parent, detail) in steps {
            if let Some(name) = detail.strip_prefix("CO-ROUTINE ") {
                subqueries.insert(id, format!("SCAN {name}"));
            } else if let Some(enclosing) = subqueries.get(&parent) {
                subqueries.insert(id, enclosing.clone());
            }
            let is_loop = detail.starts_with("SCAN") || detail.starts_with("SEARCH");
            let streams = detail.contains("VIRTUAL TABLE") || streaming.contains(&detail);
            if is_loop && !repeated.insert(parent) && streams {
                return true;
            }
            streaming.extend(subqueries.get(&id).filter(|_| streams).cloned());
            if detail.starts_with("CORRELATED") || detail.starts_with("RECURSIVE STEP") {
                repeated.insert(id);
            }
        }
        false
    }

    fn explain(&self, error: rusqlite::Error) -> anyhow::Error {
        let text = match &error {
            rusqlite::Error::SqlInputError { msg, .. } => msg.clone(),
            _ => error.to_string(),
        };
        let denied = error.sqlite_error_code() == Some(ErrorCode::AuthorizationForStatementDenied)
            || text.contains("may not be modified");
        match error {
            _ if self.data.check_time().is_err() => {
                anyhow!("the query ran out of time; a condition on `timestamp` makes it read less")
            }
            rusqlite::Error::MultipleStatement => anyhow!("give one SQL statement at a time"),
            rusqlite::Error::Empty => anyhow!("the query is empty"),
            _ if denied || matches!(error, rusqlite::Error::InvalidQuery) => {
                anyhow!("a capture is read-only, so only SELECT is allowed")
            }
            _ if text.starts_with("no such table") => {
                anyhow!("{text}; the tables are {}", TABLES.map(Table::name).join(", "))
            }
            _ if text.starts_with("no such column") => {
                anyhow!("{text}; `ingero-analyze sql --help` lists the columns")
            }
            _ => anyhow!("SQL: {text}"),
        }
    }
}

fn json(value: ValueRef) -> Value {
    match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => number.into(),
        ValueRef::Real(number) => number.into(),
        ValueRef::Text(text) => String::from_utf8_lossy(text).into(),
        ValueRef::Blob(bytes) => {
            bytes.iter().map(|b| format!("{b:02x}")).collect::<String>().into()
        }
    }
}
