//! Collections: records with a unique key, kept as columns.

use crate::array::Untyped;
use crate::call::job_options;
use crate::connection::{milliseconds, pointer};
use crate::error::{c_string, invalid, Result};
use crate::value::Lowering;
use crate::{ffi, Connection, Dtype, Metric, Plain, Priority, Results, Value};
use std::ffi::CStr;
use std::mem::size_of;
use std::ptr::{null, null_mut};
use std::slice;
use std::time::Duration;

/// A collection's column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    /// Its name.
    pub name: String,
    /// The dtype of its elements.
    pub dtype: Dtype,
    /// The shape of one record's value.
    pub shape: Vec<usize>,
    /// Whether it holds UTF-8, of at most `shape[0]` bytes.
    pub is_text: bool,
}

impl Column {
    /// A column of numbers, or with a shape, of arrays.
    pub fn new(name: &str, dtype: Dtype, shape: &[usize]) -> Self {
        Self { name: name.into(), dtype, shape: shape.into(), is_text: false }
    }

    /// A column of text with at most so many bytes.
    pub fn text(name: &str, bytes: usize) -> Self {
        Self { is_text: true, ..Self::new(name, Dtype::U8, &[bytes]) }
    }
}

/// Keys, the values of a column, or a variable of a filter. It converts from whatever a [`Value`]
/// does, and from one `&str` or several.
pub struct Field<'a>(Content<'a>);

enum Content<'a> {
    Numbers(Value<'a>),
    Text(&'a str),
    Texts(Vec<&'a str>),
}

impl<'a, T: Into<Value<'a>>> From<T> for Field<'a> {
    fn from(value: T) -> Self {
        Self(Content::Numbers(value.into()))
    }
}

impl<'a> From<&'a str> for Field<'a> {
    fn from(text: &'a str) -> Self {
        Self(Content::Text(text))
    }
}

impl<'a> Field<'a> {
    /// Several texts.
    pub fn texts<T: AsRef<str>>(texts: &'a [T]) -> Self {
        Self(Content::Texts(texts.iter().map(AsRef::as_ref).collect()))
    }

    /// Text is padded to the column's length, or with no column to the longest.
    fn lower(
        self,
        lowering: &mut Lowering<'_>,
        name: &str,
        column: Option<&Column>,
    ) -> Result<ffi::Value> {
        let (texts, mut shape) = match (self.0, column.map(|column| column.is_text)) {
            (Content::Numbers(_), Some(true)) => {
                return Err(invalid(format!("'{name}' holds text")))
            }
            (Content::Numbers(value), _) => return lowering.argument(Some(name), value),
            (_, Some(false)) => return Err(invalid(format!("'{name}' holds no text"))),
            (Content::Text(text), _) => (vec![text], vec![]),
            (Content::Texts(texts), _) => (texts.clone(), vec![texts.len()]),
        };
        let longest = texts.iter().map(|text| text.len()).max().unwrap_or(0);
        let width = column.map_or(longest.max(1), |column| column.shape[0]);
        if longest > width || texts.iter().any(|text| text.contains('\0')) {
            return Err(invalid(format!("'{name}' holds at most {width} bytes, and no null")));
        }
        let mut bytes = vec![0; texts.len() * width];
        for (row, text) in bytes.chunks_mut(width).zip(texts) {
            row[..text.len()].copy_from_slice(text.as_bytes());
        }
        shape.push(width);
        let value = lowering.argument(Some(name), Value::shaped(&bytes, &shape));
        lowering.keep(bytes);
        value
    }
}

/// Columns of some records, from [`Collection::get`] or a search.
pub struct Records<'c> {
    arrays: Vec<(String, Untyped<'c>)>,
    /// Of the arrays' rows, those that are records.
    rows: Vec<usize>,
    row_count: usize,
    /// The number of each record's query, from a search.
    pub queries: Vec<usize>,
}

impl Records<'_> {
    /// How many there are.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// A column's elements, record by record. A search also has `"score"`, of `f32`.
    pub fn column<T: Plain>(&self, name: &str) -> Result<Vec<T>> {
        let found = self.arrays.iter().find(|(selected, _)| selected == name);
        let array = &found.ok_or_else(|| invalid(format!("'{name}' was not selected")))?.1;
        let values = array.read_whole::<T>()?.values;
        let width = values.len() / self.row_count.max(1);
        Ok(self.rows.iter().flat_map(|row| &values[row * width..][..width]).copied().collect())
    }

    /// A text column's values.
    pub fn texts(&self, name: &str) -> Result<Vec<String>> {
        let bytes = self.column::<u8>(name)?;
        let rows = bytes.chunks((bytes.len() / self.len().max(1)).max(1));
        Ok(rows.map(|row| String::from_utf8_lossy(row).trim_end_matches('\0').into()).collect())
    }
}

/// Made by [`Connection::collection`]. [`Value::named`] gives it to an expression.
pub struct Collection<'c> {
    connection: &'c Connection,
    name: String,
    /// The key first.
    columns: Vec<Column>,
    options: ffi::CollectionOptions,
}

impl Connection {
    /// Opens a collection. With columns, of which the first is the key, it creates the collection,
    /// unless it exists with those.
    pub fn collection(&self, name: &str, columns: &[Column]) -> Result<Collection<'_>> {
        Collection::open(self, name, columns, false)
    }

    /// Like [`collection`](Self::collection), for one that is never saved.
    pub fn temporary_collection(&self, name: &str, columns: &[Column]) -> Result<Collection<'_>> {
        Collection::open(self, name, columns, true)
    }
}

impl<'c> Collection<'c> {
    fn open(gpu: &'c Connection, name: &str, columns: &[Column], temporary: bool) -> Result<Self> {
        let size = size_of::<ffi::CollectionOptions>();
        let options = ffi::CollectionOptions { size, temporary, ..Default::default() };
        let mut opened = Self { connection: gpu, name: name.into(), columns: Vec::new(), options };
        opened.columns = opened.describe(columns)?.0;
        opened.options.temporary = false;
        Ok(opened)
    }

    fn describe(&self, wanted: &[Column]) -> Result<(Vec<Column>, usize)> {
        let mut lowering = Lowering::new(self.connection);
        let mut columns = Vec::new();
        for column in wanted {
            columns.push(ffi::Column {
                name: lowering.text(&column.name)?,
                shape: lowering.keep(crate::array::lengths(&column.shape)),
                rank: column.shape.len().try_into().unwrap_or(u32::MAX),
                dtype: column.dtype as u32,
                is_text: column.is_text,
            });
        }
        let mut info = ffi::CollectionInfo { columns: null(), column_count: 0, length: 0 };
        // SAFETY: `lowering` holds what the columns point to. Success sets `info`, whose pointers
        // are valid until the next call.
        unsafe {
            self.connection.check(ffi::gpuops_collection_open(
                self.connection.raw,
                c_string(self.name.as_str())?.as_ptr(),
                columns.as_ptr(),
                columns.len(),
                &self.options,
                &mut info,
            ))?;
            let found =
                slice::from_raw_parts(info.columns, info.column_count).iter().map(|column| {
                    Ok(Column {
                        name: CStr::from_ptr(column.name).to_string_lossy().into(),
                        dtype: Dtype::from_number(column.dtype)
                            .ok_or_else(|| invalid("a column's dtype is newer than this crate"))?,
                        shape: (0..column.rank as usize)
                            .map(|i| *column.shape.add(i) as usize)
                            .collect(),
                        is_text: column.is_text,
                    })
                });
            Ok((found.collect::<Result<_>>()?, info.length as usize))
        }
    }

    /// With false, changes through this value do not wait until they are on disk.
    pub fn sync(mut self, sync: bool) -> Self {
        self.options.no_sync = !sync;
        self
    }

    /// Its columns, the key first.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// How many records it has.
    pub fn len(&self) -> Result<usize> {
        Ok(self.describe(&[])?.1)
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.len()? == 0)
    }

    /// Adds records, all or none. Each replaces any with its key, and the last mention wins.
    pub fn upsert<'a>(
        &self,
        columns: impl IntoIterator<Item = (&'a str, Field<'a>)>,
    ) -> Result<()> {
        let mut lowering = Lowering::new(self.connection);
        let values = columns.into_iter().map(|(name, field)| {
            field.lower(&mut lowering, name, self.columns.iter().find(|column| column.name == name))
        });
        let values = values.collect::<Result<Vec<_>>>()?;
        // SAFETY: the values borrow their memory until `finish` has returned.
        lowering.finish(unsafe {
            ffi::gpuops_collection_upsert(
                self.connection.raw,
                c_string(self.name.as_str())?.as_ptr(),
                values.as_ptr(),
                values.len(),
                &self.options,
            )
        })
    }

    fn keys(&self, lowering: &mut Lowering<'_>, keys: Field<'_>) -> Result<ffi::View> {
        let value = keys.lower(lowering, &self.columns[0].name, self.columns.first())?;
        if value.kind != ffi::MEMORY {
            return Err(invalid("keys are a slice, or text"));
        }
        // SAFETY: the kind says which member is set.
        Ok(unsafe { value.payload.memory })
    }

    /// Deletes the records with these keys, and gives how many there were.
    pub fn delete<'a>(&self, keys: impl Into<Field<'a>>) -> Result<usize> {
        let mut lowering = Lowering::new(self.connection);
        let keys = self.keys(&mut lowering, keys.into())?;
        let (name, mut deleted) = (c_string(self.name.as_str())?, 0);
        let raw = self.connection.raw;
        // SAFETY: the keys are borrowed for the call.
        lowering.finish(unsafe {
            ffi::gpuops_collection_delete(raw, name.as_ptr(), &keys, &self.options, &mut deleted)
        })?;
        Ok(deleted as usize)
    }

    /// The key and these columns of the records with these keys, each of which must have one.
    pub fn get<'a>(&self, keys: impl Into<Field<'a>>, select: &[&str]) -> Result<Records<'c>> {
        self.fetch(keys.into(), select, false)
    }

    /// Like [`get`](Self::get), but leaves out the keys that have no record.
    pub fn get_found<'a>(
        &self,
        keys: impl Into<Field<'a>>,
        select: &[&str],
    ) -> Result<Records<'c>> {
        self.fetch(keys.into(), select, true)
    }

    fn fetch(&self, keys: Field<'_>, select: &[&str], missing_ok: bool) -> Result<Records<'c>> {
        let connection = self.connection;
        let mut lowering = Lowering::new(connection);
        let keys = self.keys(&mut lowering, keys)?;
        let names = self.after_key(select);
        let texts = names.iter().map(|name| lowering.text(name)).collect::<Result<Vec<_>>>()?;
        let mut arrays = vec![null_mut(); names.len()];
        // SAFETY: `lowering` holds the keys and the names, and success sets each array.
        lowering.finish(unsafe {
            ffi::gpuops_collection_get(
                connection.raw,
                c_string(self.name.as_str())?.as_ptr(),
                &keys,
                texts.as_ptr(),
                texts.len(),
                &ffi::CollectionOptions { missing_ok, ..self.options },
                arrays.as_mut_ptr(),
            )
        })?;
        let arrays = arrays.into_iter().map(|raw| Untyped { connection, raw });
        let arrays: Vec<_> = names.into_iter().zip(arrays).collect();
        let row_count = arrays[0].1.raw_view()?.2[0];
        Ok(Records { arrays, rows: (0..row_count).collect(), row_count, queries: Vec::new() })
    }

    fn after_key(&self, select: &[&str]) -> Vec<String> {
        let key = self.columns[0].name.as_str();
        let others = select.iter().filter(|&&name| name != key);
        [&key].into_iter().chain(others).map(|&name| name.into()).collect()
    }

    /// Begins an exact search of a column for the `k` best records for each query.
    pub fn search<'a>(
        &'a self,
        column: &'a str,
        queries: impl Into<Value<'a>>,
        k: u32,
    ) -> RecordSearch<'c, 'a> {
        RecordSearch {
            collection: self,
            column,
            queries: queries.into(),
            k,
            metric: Metric::Dot,
            filter: None,
            bias: None,
            columns: 0,
            args: Vec::new(),
            select: &[],
            options: job_options(),
        }
    }
}

/// A search of a collection that is being put together.
#[must_use = "nothing happens before `run`"]
pub struct RecordSearch<'c, 'a> {
    collection: &'a Collection<'c>,
    column: &'a str,
    queries: Value<'a>,
    k: u32,
    metric: Metric,
    filter: Option<&'a str>,
    bias: Option<&'a str>,
    columns: usize,
    args: Vec<(&'a str, Field<'a>)>,
    select: &'a [&'a str],
    options: ffi::JobOptions,
}

impl<'c, 'a> RecordSearch<'c, 'a> {
    /// Sets the metric.
    pub fn metric(self, metric: Metric) -> Self {
        Self { metric, ..self }
    }

    /// Considers only the records for which this bool expression over their columns holds.
    pub fn filter(self, expression: &'a str) -> Self {
        Self { filter: Some(expression), ..self }
    }

    /// Sets a variable of the filter.
    pub fn arg(mut self, name: &'a str, value: impl Into<Field<'a>>) -> Self {
        self.args.push((name, value.into()));
        self
    }

    /// Adds this column to the score.
    pub fn bias(self, column: &'a str) -> Self {
        Self { bias: Some(column), ..self }
    }

    /// Searches only the first so many elements of each vector; 0 means all.
    pub fn columns(self, columns: usize) -> Self {
        Self { columns, ..self }
    }

    /// Gives these columns too, beside the score and the key.
    pub fn select(self, select: &'a [&'a str]) -> Self {
        Self { select, ..self }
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

    /// Searches, and gives each query's records in turn, best first.
    pub fn run(self) -> Result<Records<'c>> {
        let connection = self.collection.connection;
        let mut lowering = Lowering::new(connection);
        let queries = lowering.argument(None, self.queries)?;
        let bias = self.bias.map(|name| lowering.argument(None, Value::named(name))).transpose()?;
        let args = self.args.into_iter().map(|(name, arg)| arg.lower(&mut lowering, name, None));
        let args = args.collect::<Result<Vec<_>>>()?;
        let mut names = self.collection.after_key(self.select);
        names.insert(0, "score".into());
        let fresh = |name: &String| lowering.argument(Some(name), Value::fresh(ffi::NEW_HOST));
        let mut results = names.iter().map(fresh).collect::<Result<Vec<_>>>()?;
        let filter = self.filter.map(c_string).transpose()?;
        let options = ffi::SearchOptions {
            size: size_of::<ffi::SearchOptions>(),
            metric: self.metric as u32,
            filter: pointer(&filter),
            filter_args: args.as_ptr(),
            filter_arg_count: args.len(),
            job: &self.options,
            mask: null(),
            bias: bias.as_ref().map_or(null(), |value| value),
            ids: null(),
            columns: self.columns,
        };
        // SAFETY: the values borrow their memory until `finish` has returned.
        lowering.finish(unsafe {
            ffi::gpuops_collection_search(
                connection.raw,
                c_string(self.collection.name.as_str())?.as_ptr(),
                c_string(self.column)?.as_ptr(),
                &queries,
                self.k,
                results.as_mut_ptr(),
                results.len(),
                &options,
            )
        })?;
        let mut results = Results::new(connection, &results, &vec![true; names.len()]);
        let arrays = names.into_iter().enumerate().map(|(i, name)| Ok((name, results.take(i)?)));
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let scores = arrays[0].1.read_whole::<f32>()?.values;
        let is_distance = matches!(self.metric, Metric::L2 | Metric::Hamming);
        let padding = if is_distance { f32::INFINITY } else { f32::NEG_INFINITY };
        let rows: Vec<_> = (0..scores.len()).filter(|&row| scores[row] != padding).collect();
        let queries = rows.iter().map(|row| row / self.k as usize).collect();
        Ok(Records { arrays, rows, row_count: scores.len(), queries })
    }
}
