//! A source that is compiled once, with all of its kernels and variables.

use crate::error::{c_string, invalid};
use crate::value::Lowering;
use crate::{ffi, Connection, Dtype, Kernel, Plain, Result, Source, Value};
use std::ffi::{c_char, CStr};
use std::mem::size_of;
use std::ptr::null_mut;

/// A `__constant__` or `__device__` variable. One whose type is not known is described as bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    /// As the source spells it.
    pub name: String,
    /// Of its elements.
    pub dtype: Dtype,
    /// Empty for a number.
    pub shape: Vec<usize>,
}

/// A compiled source.
pub struct Module<'c> {
    connection: &'c Connection,
    raw: *mut ffi::Module,
    /// The names of its kernels.
    pub kernels: Vec<String>,
    /// Its variables.
    pub variables: Vec<Variable>,
    /// What the compiler said about it.
    pub messages: String,
}

/// # Safety
/// `first` points to `count` items, unless there are none.
unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    if count == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(first, count) }
}

impl Connection {
    /// Compiles a source for all of its kernels.
    pub fn module(&self, source: &Source<'_>) -> Result<Module<'_>> {
        let mut raw = null_mut();
        // SAFETY: the library copies the source.
        self.check(
            source.lend(|source| unsafe { ffi::gpuops_module_load(self.raw, source, &mut raw) })?,
        )?;
        // SAFETY: the contents, and all that they point to, last as long as the module.
        unsafe {
            let contents = &*ffi::gpuops_module_contents(raw);
            let text = |&name: &*const c_char| CStr::from_ptr(name).to_string_lossy().into_owned();
            let variable = |each: &ffi::Variable| Variable {
                name: text(&each.name),
                dtype: Dtype::from_number(each.dtype).unwrap_or(Dtype::U8),
                shape: items(each.shape, each.rank as usize).iter().map(|&n| n as usize).collect(),
            };
            let variables = items(contents.variables, contents.variable_count);
            Ok(Module {
                connection: self,
                raw,
                kernels: items(contents.kernels, contents.kernel_count).iter().map(text).collect(),
                variables: variables.iter().map(variable).collect(),
                messages: self.output(),
            })
        }
    }
}

impl<'c> Module<'c> {
    /// One of its kernels, with no compilation. It may outlive the module.
    pub fn kernel(&self, name: &str) -> Result<Kernel<'c>> {
        let (name, mut raw) = (c_string(name)?, null_mut());
        // SAFETY: the module is alive, and the library copies the name.
        self.connection
            .check(unsafe { ffi::gpuops_module_kernel(self.raw, name.as_ptr(), &mut raw) })?;
        Ok(Kernel::new(self.connection, raw))
    }

    /// Copies the value to the start of the variable.
    pub fn set<'a>(&self, name: &str, value: impl Into<Value<'a>>) -> Result<()> {
        let mut lowering = Lowering::new(self.connection);
        let value = lowering.argument(Some(name), value.into())?;
        // SAFETY: `finish` returns only once the job cannot touch a slice any more.
        lowering.finish(unsafe { ffi::gpuops_module_set(self.raw, &value, 1) })
    }

    /// The variable's elements, or with `u8` its bytes.
    pub fn get<T: Plain>(&self, name: &str) -> Result<Vec<T>> {
        let variable = self.variables.iter().find(|variable| variable.name == name);
        let variable = variable.ok_or_else(|| crate::Error {
            status: crate::Status::NotFound,
            ..invalid(format!("the module has no variable '{name}'"))
        })?;
        let bytes = variable.shape.iter().product::<usize>() * variable.dtype.size();
        let mut elements = vec![T::default(); bytes.div_ceil(size_of::<T>())];
        let mut lowering = Lowering::new(self.connection);
        let value = lowering.argument(Some(name), (&mut elements).into())?;
        // SAFETY: as in `set`.
        lowering.finish(unsafe { ffi::gpuops_module_get(self.raw, &value, 1) })?;
        Ok(elements)
    }
}

impl Drop for Module<'_> {
    fn drop(&mut self) {
        // SAFETY: the library keeps what its kernels still use.
        unsafe { ffi::gpuops_module_free(self.raw) }
    }
}
