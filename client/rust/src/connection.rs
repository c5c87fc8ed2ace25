//! Connecting, and what concerns the connection as a whole.

use crate::error::{c_string, Error, Result, Status};
use crate::ffi;
use std::cell::RefCell;
use std::ffi::{c_char, c_void, CStr, CString, OsStr};
use std::mem::size_of;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::Arc;
use std::time::Duration;

/// How to connect.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Without it: `$GPUOPS_SOCKET`, then `device`, `$GPUOPS_DEVICE` and the default paths.
    pub socket: Option<PathBuf>,
    /// The GPU whose daemon to use, in nvidia-smi's order.
    pub device: Option<u32>,
    /// What `gpuopsctl clients` shows, instead of the program's name.
    pub label: Option<String>,
    /// For each blocking call.
    pub timeout: Option<Duration>,
    /// Sleep at once when waiting.
    pub no_spin: bool,
    /// While it is set, a wait ends within 100 ms, with [`Status::Interrupted`].
    pub interrupt: Option<Arc<AtomicBool>>,
}

/// A connection to gpuopsd. After a restart of the daemon it connects anew by itself. Dropping it
/// waits for the submitted jobs that change a name or a shared array.
pub struct Connection {
    pub(crate) raw: *mut ffi::Connection,
    /// The addresses of each shared array.
    pub(crate) shared: RefCell<Vec<(Range<usize>, *mut ffi::Array)>>,
    _interrupt: Option<Arc<AtomicBool>>,
}

// SAFETY: the library ties nothing to a thread, and all that uses a connection borrows it.
unsafe impl Send for Connection {}

unsafe extern "C" fn keep_waiting(interrupt: *const c_void) -> bool {
    // SAFETY: the connection holds the flag for as long as the library can ask.
    !unsafe { &*interrupt.cast::<AtomicBool>() }.load(Ordering::Relaxed)
}

pub(crate) fn pointer(text: &Option<CString>) -> *const c_char {
    text.as_ref().map_or(null(), |text| text.as_ptr())
}

/// Rounded up, because the library takes 0 for no limit.
pub(crate) fn milliseconds(duration: Duration) -> u32 {
    duration.as_nanos().div_ceil(1_000_000).clamp(1, u32::MAX.into()) as u32
}

/// # Safety
/// `text` is a C string.
unsafe fn owned(text: *const c_char) -> String {
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

impl Connection {
    /// Connects with the default options.
    pub fn new() -> Result<Self> {
        Self::with(Options::default())
    }

    /// Connects.
    pub fn with(options: Options) -> Result<Self> {
        let socket =
            options.socket.map(|path| c_string(path.as_os_str().as_bytes())).transpose()?;
        let device = options.device.map(|number| c_string(number.to_string())).transpose()?;
        let label = options.label.map(c_string).transpose()?;
        let raw_options = ffi::ConnectOptions {
            size: size_of::<ffi::ConnectOptions>(),
            socket: pointer(&socket),
            device: pointer(&device),
            label: pointer(&label),
            timeout_ms: options.timeout.map_or(0, milliseconds),
            no_spin: options.no_spin,
            keep_waiting: options.interrupt.is_some().then_some(keep_waiting),
            context: options.interrupt.as_ref().map_or(null(), |flag| Arc::as_ptr(flag).cast()),
        };
        let mut connection =
            Self { raw: null_mut(), shared: RefCell::default(), _interrupt: options.interrupt };
        // SAFETY: the strings outlive the call, and the library copies them.
        let status = unsafe { ffi::gpuops_connect(&raw_options, &mut connection.raw) };
        connection.check(status)?;
        Ok(connection)
    }

    pub(crate) fn check(&self, status: u32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: there is always a message, also for a null connection.
        let message = unsafe { owned(ffi::gpuops_error_message(self.raw)) };
        Err(Error { status: Status::from_number(status), message })
    }

    pub(crate) fn output(&self) -> String {
        // SAFETY: the connection is open, and the text is never null.
        unsafe { owned(ffi::gpuops_output(self.raw)) }
    }

    /// The shared array that holds this address.
    pub(crate) fn shared_at(&self, address: usize) -> Option<*mut ffi::Array> {
        self.shared.borrow().iter().find(|(range, _)| range.contains(&address)).map(|entry| entry.1)
    }

    /// The path of the socket in use.
    pub fn socket(&self) -> PathBuf {
        // SAFETY: the connection is open, and the text is never null.
        OsStr::from_bytes(unsafe { CStr::from_ptr(ffi::gpuops_socket_path(self.raw)) }.to_bytes())
            .into()
    }

    /// Hangs up. The next call connects anew.
    pub fn disconnect(&mut self) {
        // SAFETY: the connection is open.
        unsafe { ffi::gpuops_disconnect(self.raw) }
    }

    /// For an event loop: when it is readable, call [`process`](Self::process), then ask each job.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        const LIMIT: u32 = 6;
        // SAFETY: the connection is open.
        let fd = unsafe { ffi::gpuops_fd(self.raw) };
        self.check(if fd < 0 { LIMIT } else { 0 })?;
        // SAFETY: it stays open until the connection is closed.
        Ok(unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// Moves every job on, and never blocks.
    pub fn process(&self) -> Result<()> {
        // SAFETY: the connection is open.
        self.check(unsafe { ffi::gpuops_process(self.raw) })
    }

    /// Gives JSON. Topics: status, ops, arrays, all-arrays, clients, metrics.
    pub fn query(&self, topic: &str) -> Result<String> {
        let mut json = null();
        // SAFETY: success sets `json`, which lasts until the next call.
        unsafe {
            self.check(ffi::gpuops_query(self.raw, c_string(topic)?.as_ptr(), &mut json))?;
            Ok(owned(json))
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the connection any more.
        unsafe { ffi::gpuops_close(self.raw) }
    }
}
