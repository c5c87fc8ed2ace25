//! Failures.

use std::ffi::CString;
use std::fmt;

macro_rules! statuses {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        /// What sort of failure it was.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Status {
            $($(#[$doc])* $name,)*
            /// One that a later release added.
            Other(u32),
        }

        impl Status {
            pub(crate) fn from_number(number: u32) -> Self {
                match number {
                    $($number => Self::$name,)*
                    _ => Self::Other(number),
                }
            }
        }
    };
}

statuses! {
    /// A wrong argument, expression, shape or index.
    Invalid = 1,
    /// No such name, handle, kernel or topic.
    NotFound = 2,
    /// A put if absent found the name taken.
    Exists = 3,
    /// Not this user's to do.
    Denied = 4,
    /// The device or the host is out of memory.
    NoMemory = 5,
    /// Past a quota or a stated limit.
    Limit = 6,
    /// Not on this backend, release or configuration.
    Unsupported = 7,
    /// No daemon could be reached; nothing ran.
    NoDaemon = 8,
    /// The daemon went away with the job in flight.
    OutcomeUnknown = 9,
    /// The array did not survive a fork, a stop or a crash.
    Gone = 10,
    /// The wait ended; the job did not.
    Timeout = 11,
    /// The interrupt flag was set.
    Interrupted = 12,
    /// The job outran its deadline and was ended.
    Deadline = 13,
    /// The job was cancelled.
    Cancelled = 14,
    /// The message holds the compiler's.
    CompileFailed = 15,
    /// A user's kernel faulted, asserted or trapped.
    KernelFault = 16,
    /// The driver reported an error.
    DeviceFailed = 17,
    /// A malformed message, or versions that do not match.
    Protocol = 18,
    /// Nothing ran: prepare it again.
    UnknownProgram = 19,
    /// A named array changed since it was read.
    Changed = 20,
    /// The daemon cannot write or read its state folder.
    DiskFailed = 21,
}

/// A failed call.
#[derive(Clone, Debug)]
pub struct Error {
    /// What sort of failure it was.
    pub status: Status,
    /// Its cause.
    pub message: String,
}

/// The outcome of a call.
pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error { status: Status::Invalid, message: message.into() }
}

pub(crate) fn c_string(text: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(text).map_err(|_| invalid("text has a null character in it"))
}
