//! Launches that run in order, as one job.

use crate::call::job_options;
use crate::connection::milliseconds;
use crate::value::Lowering;
use crate::{ffi, Call, Connection, Job, Priority, Result};
use std::ptr::null_mut;
use std::time::Duration;

/// Up to 64 launches that are being put together. They pass data on in device arrays.
#[must_use = "nothing happens before `run` or `submit`"]
pub struct Sequence<'c, 'a> {
    connection: &'c Connection,
    launches: Vec<Call<'c, 'a>>,
    options: ffi::JobOptions,
}

impl Connection {
    /// Begins a sequence.
    pub fn sequence<'a>(&self) -> Sequence<'_, 'a> {
        Sequence { connection: self, launches: Vec::new(), options: job_options() }
    }
}

impl<'c, 'a> Sequence<'c, 'a> {
    /// Adds what [`Kernel::launch`](crate::Kernel::launch) began.
    pub fn then(mut self, launch: Call<'c, 'a>) -> Self {
        self.launches.push(launch);
        self
    }

    /// Sets the priority.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.options.priority = priority as u32;
        self
    }

    /// Has the daemon end the job once all of it has taken this long.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.options.deadline_ms = milliseconds(deadline);
        self
    }

    fn lower(&mut self, submitted: bool) -> Result<(Lowering<'c>, Vec<ffi::Launch>)> {
        let mut lowering = Lowering::new(self.connection);
        (lowering.submitted, lowering.kernel) = (submitted, true);
        let launches = self.launches.drain(..).map(|call| call.into_launch(&mut lowering));
        let launches = launches.collect::<Result<_>>()?;
        Ok((lowering, launches))
    }

    /// Runs the job, and gives what its kernels printed.
    pub fn run(mut self) -> Result<String> {
        let (lowering, launches) = self.lower(false)?;
        // SAFETY: the values borrow their memory for 'a, and `finish` returns only once the job
        // cannot touch a slice any more.
        lowering.finish(unsafe {
            ffi::gpuops_sequence_run(
                self.connection.raw,
                launches.as_ptr(),
                launches.len(),
                &self.options,
            )
        })?;
        Ok(self.connection.output())
    }

    /// Starts the job. It takes a copy of each slice, and cannot write to one.
    pub fn submit(mut self) -> Result<Job<'c>> {
        let (lowering, launches) = self.lower(true)?;
        let mut raw = null_mut();
        // SAFETY: the lowering owns all that the values point to, on the heap, and goes to the job.
        self.connection.check(unsafe {
            ffi::gpuops_sequence_submit(
                self.connection.raw,
                launches.as_ptr(),
                launches.len(),
                &self.options,
                &mut raw,
            )
        })?;
        Ok(Job::adopt(self.connection, raw, lowering))
    }
}
