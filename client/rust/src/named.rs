//! Named arrays, and search.

use crate::call::job_options;
use crate::connection::{milliseconds, pointer};
use crate::error::{c_string, Result};
use crate::value::Lowering;
use crate::{ffi, Connection, DeviceArray, Plain, Priority, Results, Value};
use std::mem::size_of;
use std::ptr::null;
use std::time::Duration;

/// How a row is scored against a query.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Metric {
    /// The dot product; higher is better.
    #[default]
    Dot,
    /// The cosine; higher is better.
    Cosine,
    /// The Euclidean distance; lower is better.
    L2,
    /// The count of unequal bits between `u8` rows and queries; lower is better.
    Hamming,
}

/// `k` entries for each query in turn, best first.
#[derive(Clone, Debug, PartialEq)]
pub struct Matches<Id = i64> {
    /// The scores.
    pub scores: Vec<f32>,
    /// The row numbers or ids; -1, or all ones if unsigned, where there were too few candidates.
    pub rows: Vec<Id>,
}

/// A copy of an array, as it was at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot<T> {
    /// The elements, in C order.
    pub values: Vec<T>,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// A named array's generation at that moment, for [`Connection::put_if`]; otherwise 0.
    pub generation: u64,
}

/// A search that is being put together.
#[must_use = "nothing happens before `run`"]
pub struct Search<'a> {
    connection: &'a Connection,
    rows: Value<'a>,
    queries: Value<'a>,
    k: u32,
    metric: Metric,
    filter: Option<&'a str>,
    mask: Option<Value<'a>>,
    bias: Option<Value<'a>>,
    columns: usize,
    args: Vec<(&'a str, Value<'a>)>,
    options: ffi::JobOptions,
}

impl<'a> Search<'a> {
    /// Sets the metric.
    pub fn metric(self, metric: Metric) -> Self {
        Self { metric, ..self }
    }

    /// Considers only the rows for which this bool expression holds.
    pub fn filter(self, expression: &'a str) -> Self {
        Self { filter: Some(expression), ..self }
    }

    /// Considers only the rows whose element of this bool array is true.
    pub fn mask(self, mask: impl Into<Value<'a>>) -> Self {
        Self { mask: Some(mask.into()), ..self }
    }

    /// Adds a number for each row to its score.
    pub fn bias(self, bias: impl Into<Value<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Searches only the first so many columns of each row; 0 means all.
    pub fn columns(self, columns: usize) -> Self {
        Self { columns, ..self }
    }

    /// Sets a variable of the filter.
    pub fn arg(mut self, name: &'a str, value: impl Into<Value<'a>>) -> Self {
        self.args.push((name, value.into()));
        self
    }

    /// Sets the priority.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.options.priority = priority as u32;
        self
    }

    /// Has the daemon end the search once it has taken this long.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.options.deadline_ms = milliseconds(deadline);
        self
    }

    /// Searches, and waits.
    pub fn run(self) -> Result<Matches> {
        self.find(None)
    }

    /// Like [`run`](Self::run), but gives each row's element of `ids` in place of its number.
    pub fn run_with_ids<Id: Plain>(self, ids: impl Into<Value<'a>>) -> Result<Matches<Id>> {
        self.find(Some(ids.into()))
    }

    fn find<Id: Plain>(self, ids: Option<Value<'a>>) -> Result<Matches<Id>> {
        let mut lowering = Lowering::new(self.connection);
        let mut lower = |value: Option<_>| value.map(|v| lowering.argument(None, v)).transpose();
        let (mask, bias, ids) = (lower(self.mask)?, lower(self.bias)?, lower(ids)?);
        let rows = lowering.argument(None, self.rows)?;
        let queries = lowering.argument(None, self.queries)?;
        let args = self.args.into_iter().map(|(name, value)| lowering.argument(Some(name), value));
        let args = args.collect::<Result<Vec<_>>>()?;
        let mut fresh = || lowering.result(Value::fresh(ffi::NEW_HOST));
        let mut results = [fresh()?, fresh()?];
        let filter = self.filter.map(c_string).transpose()?;
        let options = ffi::SearchOptions {
            size: size_of::<ffi::SearchOptions>(),
            metric: self.metric as u32,
            filter: pointer(&filter),
            filter_args: args.as_ptr(),
            filter_arg_count: args.len(),
            job: &self.options,
            mask: mask.as_ref().map_or(null(), |value| value),
            bias: bias.as_ref().map_or(null(), |value| value),
            ids: ids.as_ref().map_or(null(), |value| value),
            columns: self.columns,
        };
        // SAFETY: the values borrow their memory until `finish` has returned.
        lowering.finish(unsafe {
            ffi::gpuops_search(
                self.connection.raw,
                &rows,
                &queries,
                self.k,
                results.as_mut_ptr(),
                &options,
            )
        })?;
        let mut results = Results::new(self.connection, &results, &[true; 2]);
        let scores = results.host(0)?.as_slice()?.to_vec();
        let rows = results.host(1)?.as_slice()?.to_vec();
        Ok(Matches { scores, rows })
    }
}

struct StoreFlags {
    take: bool,
    temporary: bool,
}

const PLAIN: StoreFlags = StoreFlags { take: false, temporary: false };

impl Connection {
    /// Begins an exact search for the `k` best rows for each query.
    pub fn search<'a>(
        &'a self,
        rows: impl Into<Value<'a>>,
        queries: impl Into<Value<'a>>,
        k: u32,
    ) -> Search<'a> {
        Search {
            connection: self,
            rows: rows.into(),
            queries: queries.into(),
            k,
            metric: Metric::Dot,
            filter: None,
            mask: None,
            bias: None,
            columns: 0,
            args: Vec::new(),
            options: job_options(),
        }
    }

    fn store<'a>(
        &self,
        mode: u32,
        arrays: impl IntoIterator<Item = (&'a str, Value<'a>)>,
        rows: Option<Value<'_>>,
        flags: StoreFlags,
        if_generations: Option<&[u64]>,
    ) -> Result<i64> {
        let mut lowering = Lowering::new(self);
        let values = arrays.into_iter().map(|(name, value)| lowering.argument(Some(name), value));
        let values = values.collect::<Result<Vec<_>>>()?;
        let rows = rows.map(|rows| lowering.argument(None, rows)).transpose()?;
        let rows = rows.as_ref().map_or(null(), |value| value);
        let options = ffi::StoreOptions {
            size: size_of::<ffi::StoreOptions>(),
            mode,
            rows,
            take: flags.take,
            if_generations: if_generations.map_or(null(), <[u64]>::as_ptr),
            kinds: null(),
            temporary: flags.temporary,
        };
        let mut first_row = 0;
        // SAFETY: the values borrow their memory until `finish` has returned.
        lowering.finish(unsafe {
            ffi::gpuops_store(self.raw, values.as_ptr(), values.len(), &options, &mut first_row)
        })?;
        Ok(first_row)
    }

    fn store_if<'a>(
        &self,
        mode: u32,
        arrays: impl IntoIterator<Item = (&'a str, Value<'a>, u64)>,
        rows: Option<Value<'_>>,
    ) -> Result<i64> {
        let (arrays, generations): (Vec<_>, Vec<_>) =
            arrays.into_iter().map(|(name, value, generation)| ((name, value), generation)).unzip();
        self.store(mode, arrays, rows, PLAIN, Some(&generations))
    }

    /// Reads a named array, with the generation of what was read.
    pub fn get<T: Plain>(&self, name: &str) -> Result<Snapshot<T>> {
        match self.read_snapshot(name) {
            // Names can outlive a crash of the daemon, and snapshots do not.
            Err(error) if error.status == crate::Status::Gone => self.read_snapshot(name),
            outcome => outcome,
        }
    }

    /// Creates or replaces named arrays, all or none.
    pub fn put<'a>(&self, arrays: impl IntoIterator<Item = (&'a str, Value<'a>)>) -> Result<()> {
        self.store(ffi::PUT, arrays, None, PLAIN, None).map(drop)
    }

    /// Creates named arrays, or fails with [`Status::Exists`](crate::Status::Exists).
    pub fn put_if_absent<'a>(
        &self,
        arrays: impl IntoIterator<Item = (&'a str, Value<'a>)>,
    ) -> Result<()> {
        self.store(ffi::PUT_IF_ABSENT, arrays, None, PLAIN, None).map(drop)
    }

    /// Like [`put`](Self::put), but the names are never saved, until they are removed.
    pub fn put_temporary<'a>(
        &self,
        arrays: impl IntoIterator<Item = (&'a str, Value<'a>)>,
    ) -> Result<()> {
        self.store(ffi::PUT, arrays, None, StoreFlags { temporary: true, ..PLAIN }, None).map(drop)
    }

    /// Waits until every change that has been acknowledged, to anyone, is on disk.
    pub fn sync(&self) -> Result<()> {
        // SAFETY: the connection is open.
        self.check(unsafe { ffi::gpuops_sync(self.raw) })
    }

    /// Gives a device array a name, without copying it.
    pub fn put_device<T: Plain>(&self, name: &str, array: DeviceArray<'_, T>) -> Result<()> {
        self.store(
            ffi::PUT,
            [(name, Value::from(&array))],
            None,
            StoreFlags { take: true, ..PLAIN },
            None,
        )
        .map(drop)
    }

    /// Adds rows to each name, all or none, and gives the number of the first new row.
    pub fn append<'a>(
        &self,
        arrays: impl IntoIterator<Item = (&'a str, Value<'a>)>,
    ) -> Result<i64> {
        self.store(ffi::APPEND, arrays, None, PLAIN, None)
    }

    /// Overwrites the rows with these numbers, all or none.
    pub fn set<'a>(&self, name: &'a str, rows: &[i64], values: impl Into<Value<'a>>) -> Result<()> {
        self.store(ffi::SET, [(name, values.into())], Some(rows.into()), PLAIN, None).map(drop)
    }

    /// Like [`put`](Self::put), if each name still has the generation that is given with it, where
    /// 0 means that it must not exist. Otherwise nothing changes, and the call fails with
    /// [`Status::Changed`](crate::Status::Changed).
    pub fn put_if<'a>(
        &self,
        arrays: impl IntoIterator<Item = (&'a str, Value<'a>, u64)>,
    ) -> Result<()> {
        self.store_if(ffi::PUT, arrays, None).map(drop)
    }

    /// Like [`append`](Self::append), on the condition of [`put_if`](Self::put_if).
    pub fn append_if<'a>(
        &self,
        arrays: impl IntoIterator<Item = (&'a str, Value<'a>, u64)>,
    ) -> Result<i64> {
        self.store_if(ffi::APPEND, arrays, None)
    }

    /// Like [`set`](Self::set), on the condition of [`put_if`](Self::put_if).
    pub fn set_if<'a>(
        &self,
        name: &'a str,
        rows: &[i64],
        values: impl Into<Value<'a>>,
        generation: u64,
    ) -> Result<()> {
        self.store_if(ffi::SET, [(name, values.into(), generation)], Some(rows.into())).map(drop)
    }

    /// `audience` is `none`, `all` or `group:GROUP`.
    pub fn share(&self, name: &str, audience: &str) -> Result<()> {
        // SAFETY: the texts outlive the call.
        self.check(unsafe {
            ffi::gpuops_share(self.raw, c_string(name)?.as_ptr(), c_string(audience)?.as_ptr())
        })
    }

    /// Removes a named array.
    pub fn remove(&self, name: &str) -> Result<()> {
        // SAFETY: the text outlives the call.
        self.check(unsafe { ffi::gpuops_remove(self.raw, c_string(name)?.as_ptr()) })
    }
}
