//! Use the GPU that gpuopsd owns, with no CUDA in this process.
//!
//! ```no_run
//! let gpu = gpuops::Connection::new()?;
//! let doubled: Vec<i32> = gpu.eval("x * 2").arg("x", &[1, 2, 3]).to_vec()?;
//! assert_eq!(doubled, [2, 4, 6]);
//! # Ok::<(), gpuops::Error>(())
//! ```
//!
//! Safe code cannot touch memory that a job still uses, and that rests on no destructor: a blocking
//! call borrows slices, a submitted job copies them, and a [`HostArray`] hands out its elements
//! only after the jobs that use it.
//!
//! ```compile_fail,E0502
//! let gpu = gpuops::Connection::new()?;
//! let mut y = gpu.shared::<f32>(&[4])?;
//! let elements = y.as_slice()?;
//! let job = gpu.eval("x + 1").arg("x", &[0f32; 4]).out(&mut y).submit()?;
//! println!("{}", elements[0]);
//! # Ok::<(), gpuops::Error>(())
//! ```
//!
//! A forked child shares the memory of its parent's shared arrays, and no borrow can see into
//! another process. See [`Connection::shared`] for what the `unsafe` code that forks must uphold.
#![deny(missing_docs, unsafe_op_in_unsafe_fn)]

mod array;
mod bundles;
mod call;
mod collection;
mod connection;
mod element;
mod error;
mod ffi;
mod loan;
mod module;
mod named;
mod program;
mod sequence;
mod value;

pub use array::{DeviceArray, HostArray};
pub use call::{Call, Job, Priority, Results};
pub use collection::{Collection, Column, Field, RecordSearch, Records};
pub use connection::{Connection, Options};
pub use element::{Bf16, Bool, Dtype, Element, Plain, F16};
pub use error::{Error, Result, Status};
pub use loan::Loan;
pub use module::{Module, Variable};
pub use named::{Matches, Metric, Search, Snapshot};
pub use program::{Format, Kernel, Program, Source};
pub use sequence::Sequence;
pub use value::Value;
