//! Running a program: the call, the job and the results.

use crate::array::Untyped;
use crate::bundles::call_text;
use crate::connection::milliseconds;
use crate::error::{c_string, invalid, Result, Status};
use crate::value::Lowering;
use crate::{ffi, Connection, DeviceArray, HostArray, Plain, Value};
use std::borrow::Cow;
use std::mem::size_of;
use std::ptr::null_mut;
use std::time::Duration;

/// Which of one user's jobs go first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Priority {
    /// The default.
    #[default]
    Interactive,
    /// Yields to the same user's interactive jobs.
    Batch,
}

pub(crate) enum Target<'a> {
    Text(&'a str),
    Function(&'a str),
    Expression(*mut ffi::Program),
    Kernel(*mut ffi::Program),
}

/// A job that is being put together.
#[must_use = "nothing happens before `run`, `to_vec` or `submit`"]
pub struct Call<'c, 'a> {
    connection: &'c Connection,
    target: Target<'a>,
    args: Vec<(Option<&'a str>, Value<'a>)>,
    results: Vec<Value<'a>>,
    pub(crate) options: ffi::JobOptions,
}

pub(crate) fn job_options() -> ffi::JobOptions {
    ffi::JobOptions { size: size_of::<ffi::JobOptions>(), ..Default::default() }
}

/// A call in the form that the library takes.
struct Lowered<'c> {
    lowering: Lowering<'c>,
    args: Vec<ffi::Value>,
    results: Vec<ffi::Value>,
    fresh: Vec<bool>,
}

impl<'c, 'a> Call<'c, 'a> {
    pub(crate) fn new(connection: &'c Connection, target: Target<'a>) -> Self {
        Self { connection, target, args: Vec::new(), results: Vec::new(), options: job_options() }
    }

    /// Sets an expression's variable, a function's parameter, or a kernel's symbol.
    pub fn arg(mut self, name: &'a str, value: impl Into<Value<'a>>) -> Self {
        self.args.push((Some(name), value.into()));
        self
    }

    /// Adds a function's or a kernel's next parameter.
    pub fn param(mut self, value: impl Into<Value<'a>>) -> Self {
        self.args.push((None, value.into()));
        self
    }

    /// Puts the next result in this array, which must have its dtype and shape.
    pub fn out(mut self, array: impl Into<Value<'a>>) -> Self {
        self.results.push(array.into());
        self
    }

    /// Makes the next result a new host array. That is the default for a prepared expression's
    /// results, and for the only result of [`Connection::eval`].
    pub fn out_host(self) -> Self {
        self.out(Value::fresh(ffi::NEW_HOST))
    }

    /// Makes the next result a new device array.
    pub fn out_device(self) -> Self {
        self.out(Value::fresh(ffi::NEW_DEVICE))
    }

    /// Sets the priority.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.options.priority = priority as u32;
        self
    }

    /// Has the daemon end the job once it has taken this long.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.options.deadline_ms = milliseconds(deadline);
        self
    }

    /// Sets a kernel's dynamic shared memory.
    pub fn shared_bytes(mut self, bytes: u32) -> Self {
        self.options.shared_bytes = bytes;
        self
    }

    /// The expression to evaluate, if there is no program yet.
    fn text(&self) -> Option<Cow<'a, str>> {
        match self.target {
            Target::Text(text) => Some(text.into()),
            Target::Function(_) => {
                Some(call_text(self.args.iter().map(|(name, _)| *name), self.results.len()).into())
            }
            Target::Expression(_) | Target::Kernel(_) => None,
        }
    }

    fn lower(&mut self, submitted: bool) -> Result<Lowered<'c>> {
        let count = match self.target {
            Target::Text(_) | Target::Function(_) => 1,
            // SAFETY: the call borrows the program.
            Target::Expression(program) => unsafe { ffi::gpuops_program_result_count(program) },
            Target::Kernel(_) => 0,
        };
        self.results.resize_with(count.max(self.results.len()), || Value::fresh(ffi::NEW_HOST));
        let mut lowering = Lowering::new(self.connection);
        lowering.submitted = submitted;
        lowering.kernel = matches!(self.target, Target::Kernel(_));
        let mut args = Vec::with_capacity(self.args.len() + 1);
        for (i, (name, value)) in self.args.drain(..).enumerate() {
            args.push(match self.target {
                Target::Function(_) => lowering.argument(Some(&format!("a{i}")), value)?,
                _ => lowering.argument(name, value)?,
            });
        }
        if let Target::Function(name) = self.target {
            args.push(lowering.argument(Some("f"), Value::named(name))?);
        }
        let results = self.results.drain(..).map(|value| lowering.result(value));
        let results = results.collect::<Result<Vec<_>>>()?;
        let fresh = results.iter().map(|value| value.kind <= ffi::NEW_DEVICE).collect();
        Ok(Lowered { lowering, args, results, fresh })
    }

    /// The call as one launch of a sequence.
    pub(crate) fn into_launch(self, lowering: &mut Lowering<'_>) -> Result<ffi::Launch> {
        let Target::Kernel(kernel) = self.target else {
            return Err(invalid("a sequence takes only launches of kernels"));
        };
        let ffi::JobOptions { priority, deadline_ms, grid, block, shared_bytes, .. } = self.options;
        if priority != 0 || deadline_ms != 0 || !self.results.is_empty() {
            return Err(invalid("a launch in a sequence has no priority, deadline or result"));
        }
        let args = self.args.into_iter().map(|(name, value)| lowering.argument(name, value));
        let args = args.collect::<Result<Vec<_>>>()?;
        let arg_count = args.len();
        Ok(ffi::Launch { kernel, args: lowering.keep(args), arg_count, grid, block, shared_bytes })
    }

    /// Runs the job and waits for it.
    pub fn run(mut self) -> Result<Results<'c>> {
        let text = self.text().unwrap_or_default();
        let Lowered { lowering, args, mut results, fresh } = self.lower(false)?;
        let (outputs, count) = (results.as_mut_ptr(), results.len());
        // SAFETY: the values borrow their memory for 'a, and `finish` returns only once the job
        // cannot touch a slice any more.
        lowering.finish(unsafe {
            match self.target {
                Target::Text(_) | Target::Function(_) => ffi::gpuops_eval(
                    self.connection.raw,
                    c_string(&*text)?.as_ptr(),
                    args.as_ptr(),
                    args.len(),
                    outputs,
                    count,
                    &self.options,
                ),
                Target::Expression(program) | Target::Kernel(program) => ffi::gpuops_run(
                    program,
                    args.as_ptr(),
                    args.len(),
                    outputs,
                    count,
                    &self.options,
                ),
            }
        })?;
        Ok(Results::new(self.connection, &results, &fresh))
    }

    /// Runs the job, and gives the elements of its first result.
    pub fn to_vec<T: Plain>(self) -> Result<Vec<T>> {
        Ok(self.run()?.host::<T>(0)?.as_slice()?.to_vec())
    }

    /// Starts the job. It takes a copy of each slice, and cannot write to one.
    pub fn submit(mut self) -> Result<Job<'c>> {
        let prepared;
        let program = match self.target {
            Target::Expression(program) | Target::Kernel(program) => program,
            Target::Text(_) | Target::Function(_) => {
                prepared = self.connection.prepare(&self.text().unwrap_or_default())?;
                if matches!(self.target, Target::Text(_)) {
                    self.target = Target::Expression(prepared.0.raw);
                }
                prepared.0.raw
            }
        };
        let mut job = Job { connection: self.connection, raw: null_mut(), call: self.lower(true)? };
        let Lowered { args, results, .. } = &mut job.call;
        // SAFETY: the job owns all that the values point to, on the heap, so forgetting it only
        // leaks. The library itself holds on to the program and the arrays.
        self.connection.check(unsafe {
            ffi::gpuops_submit(
                program,
                args.as_ptr(),
                args.len(),
                results.as_mut_ptr(),
                results.len(),
                &self.options,
                &mut job.raw,
            )
        })?;
        Ok(job)
    }
}

/// A submitted job. If it is dropped it still runs, and writes the arrays and names it was given.
pub struct Job<'c> {
    connection: &'c Connection,
    raw: *mut ffi::Job,
    call: Lowered<'c>,
}

impl<'c> Job<'c> {
    /// Takes a job that has no results, and what its values point to.
    pub(crate) fn adopt(
        connection: &'c Connection,
        raw: *mut ffi::Job,
        lowering: Lowering<'c>,
    ) -> Self {
        let call = Lowered { lowering, args: Vec::new(), results: Vec::new(), fresh: Vec::new() };
        Self { connection, raw, call }
    }

    fn wait_ms(&self, timeout_ms: i32) -> Result<()> {
        // SAFETY: the job is alive, and so are its results.
        self.connection.check(unsafe { ffi::gpuops_job_wait(self.raw, timeout_ms) })
    }

    /// Waits up to `timeout`, and tells whether [`wait`](Self::wait) would now return at once.
    pub fn ends_within(&self, timeout: Duration) -> bool {
        let outcome = self.wait_ms(timeout.as_millis().try_into().unwrap_or(i32::MAX));
        !outcome.is_err_and(|error| matches!(error.status, Status::Timeout | Status::Interrupted))
    }

    /// Waits for as long as it takes.
    pub fn wait(mut self) -> Result<Results<'c>> {
        self.wait_ms(-1)?;
        Ok(self.take_results())
    }

    /// Asks for the job to end early. [`wait`](Self::wait) tells whether it did.
    pub fn cancel(&self) -> Result<()> {
        // SAFETY: the job is alive.
        self.connection.check(unsafe { ffi::gpuops_job_cancel(self.raw) })
    }

    fn take_results(&mut self) -> Results<'c> {
        Results::new(self.connection, &self.call.results, &std::mem::take(&mut self.call.fresh))
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        // SAFETY: after this the library lets go of the memory that the job owns.
        unsafe { ffi::gpuops_job_free(self.raw) };
        self.take_results();
    }
}

/// What a job made.
pub struct Results<'c> {
    arrays: Vec<Option<Untyped<'c>>>,
    /// What a kernel printed.
    pub output: String,
}

impl<'c> Results<'c> {
    pub(crate) fn new(connection: &'c Connection, values: &[ffi::Value], fresh: &[bool]) -> Self {
        let adopt = |(value, &fresh): (&ffi::Value, &bool)| {
            // SAFETY: the kind says which member is set.
            (fresh && value.kind == ffi::ARRAY)
                .then(|| Untyped { connection, raw: unsafe { value.payload.array } })
        };
        Self { arrays: values.iter().zip(fresh).map(adopt).collect(), output: connection.output() }
    }

    pub(crate) fn take(&mut self, index: usize) -> Result<Untyped<'c>> {
        let array = self.arrays.get_mut(index).and_then(Option::take);
        array.ok_or_else(|| invalid(format!("result {index} is not a new array, or was taken")))
    }

    /// Takes a result that is a new host array.
    pub fn host<T: Plain>(&mut self, index: usize) -> Result<HostArray<'c, T>> {
        HostArray::new(self.take(index)?)
    }

    /// Takes a result that is a new device array.
    pub fn device<T: Plain>(&mut self, index: usize) -> Result<DeviceArray<'c, T>> {
        DeviceArray::new(self.take(index)?)
    }
}
