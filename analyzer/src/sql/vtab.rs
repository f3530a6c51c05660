//! Offers a table to SQLite as a virtual table, and turns conditions on time into a window.

use crate::tables::{Cell, Cursor, Data, Table};
use rusqlite::types::{Null, ValueRef};
use rusqlite::vtab::{
    Context, CreateVTab, Filters, IndexConstraintOp as Operator, IndexInfo, Module, VTab,
    VTabConnection, VTabCursor, VTabKind,
};
use rusqlite::{Connection, Error, Result, ffi};
use std::borrow::Cow;
use std::ffi::{CStr, CString, c_int};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

pub(super) fn create(db: &Connection, table: &'static dyn Table, data: &Arc<Data>) -> Result<()> {
    const MODULE: Module<Virtual> = Module::read_only_module();
    let (name, module) = (table.name(), format!("ingcap_{}", table.name()));
    db.create_module(module.as_str(), &MODULE, Some(AssertUnwindSafe((table, data.clone()))))?;
    db.execute_batch(&format!("CREATE VIRTUAL TABLE {name} USING {module}"))
}

#[repr(C)]
struct Virtual {
    base: ffi::sqlite3_vtab,
    table: &'static dyn Table,
    data: Arc<Data>,
}

// SAFETY: only `base` is not `Send`, and SQLite alone touches it, under the connection's lock.
unsafe impl Send for Virtual {}

// SAFETY: the struct is `repr(C)` and begins with `sqlite3_vtab`.
unsafe impl VTab for Virtual {
    type Aux = AssertUnwindSafe<(&'static dyn Table, Arc<Data>)>;
    type Cursor<'a> = Rows<'a>;

    fn connect(
        _: &mut VTabConnection,
        aux: Option<&Self::Aux>,
        _: &str,
        _: &str,
        _: &str,
        _: &[&str],
    ) -> Result<(Cow<'static, CStr>, Self)> {
        let (table, data) = aux.ok_or(Error::InvalidQuery)?.0.clone();
        let declaration = CString::new(super::declaration(table))?;
        Ok((declaration.into(), Self { base: ffi::sqlite3_vtab::default(), table, data }))
    }

    /// The plan is one character for each argument of `filter`: how `timestamp` compares to it.
    /// SQLite still tests every row, so the window may be wider than the condition.
    fn best_index(&self, info: &mut IndexInfo) -> Result<bool> {
        let time = self.table.headings().iter().position(|heading| heading.name == "timestamp");
        let mut plan = String::new();
        for (constraint, mut usage) in info.constraints_and_usages() {
            if !constraint.is_usable() || time.is_none_or(|t| t as c_int != constraint.column()) {
                continue;
            }
            plan.push(match constraint.operator() {
                Operator::SQLITE_INDEX_CONSTRAINT_EQ => '=',
                Operator::SQLITE_INDEX_CONSTRAINT_GT | Operator::SQLITE_INDEX_CONSTRAINT_GE => '>',
                Operator::SQLITE_INDEX_CONSTRAINT_LT | Operator::SQLITE_INDEX_CONSTRAINT_LE => '<',
                _ => continue,
            });
            usage.set_argv_index(plan.len() as c_int);
        }
        info.set_idx_str(&plan)?;
        // A high cost makes this the outer loop of a join, where it is read once. A window lowers
        // it only slightly, or SQLite would scan once for each side of an OR and merge the results
        // by row id, and ours count from the start of each scan.
        info.set_estimated_cost(if plan.is_empty() { 1e12 } else { 0.9e12 });
        info.set_estimated_rows(1_000_000);
        Ok(true)
    }

    fn open(&self) -> Result<Rows<'_>> {
        Ok(Rows { base: ffi::sqlite3_vtab_cursor::default(), owner: self, cursor: None, number: 0 })
    }
}

impl CreateVTab for Virtual {
    const KIND: VTabKind = VTabKind::Default;
}

#[repr(C)]
struct Rows<'a> {
    base: ffi::sqlite3_vtab_cursor,
    owner: &'a Virtual,
    /// `None` past the last row.
    cursor: Option<Box<dyn Cursor + 'a>>,
    number: i64,
}

// SAFETY: the struct is `repr(C)` and begins with `sqlite3_vtab_cursor`.
unsafe impl VTabCursor for Rows<'_> {
    fn filter(&mut self, _: c_int, plan: Option<&CStr>, arguments: &Filters) -> Result<()> {
        let (mut first, mut last) = (0, u64::MAX);
        for (&relation, value) in plan.unwrap_or_default().to_bytes().iter().zip(arguments.iter()) {
            let (below, above) = match value {
                ValueRef::Integer(time) => (time.max(0) as u64, time.max(0) as u64),
                ValueRef::Real(time) => (time.floor() as u64, time.ceil() as u64),
                _ => continue,
            };
            if relation != b'<' {
                first = first.max(below);
            }
            if relation != b'>' {
                last = last.min(above);
            }
        }
        self.cursor = Some(self.owner.table.scan(&self.owner.data, first..=last));
        self.number = 0;
        self.next()
    }

    fn next(&mut self) -> Result<()> {
        self.number += 1;
        if let Some(cursor) = &mut self.cursor
            && !cursor.advance().map_err(|error| Error::ModuleError(error.to_string()))?
        {
            self.cursor = None;
        }
        Ok(())
    }

    fn eof(&self) -> bool {
        self.cursor.is_none()
    }

    fn column(&self, context: &mut Context, column: c_int) -> Result<()> {
        match self.cursor.as_ref().map_or(Cell::Null, |cursor| cursor.cell(column as usize)) {
            Cell::Null => context.set_result(Null),
            Cell::Integer(number) => context.set_result(number),
            Cell::Text(text) => context.set_result(text),
        }
    }

    fn rowid(&self) -> Result<i64> {
        Ok(self.number)
    }
}
