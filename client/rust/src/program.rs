//! Expressions and users' kernels.

use crate::call::Target;
use crate::connection::pointer;
use crate::error::{c_string, Result};
use crate::{ffi, Call, Connection, Dtype};
use std::ffi::CString;
use std::mem::size_of;
use std::ptr::{null, null_mut};

pub(crate) struct Handle<'c> {
    connection: &'c Connection,
    pub raw: *mut ffi::Program,
}

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        // SAFETY: the library keeps what a job still uses.
        unsafe { ffi::gpuops_program_free(self.raw) }
    }
}

/// A prepared expression.
pub struct Program<'c>(pub(crate) Handle<'c>);

impl<'c> Program<'c> {
    /// Begins a job.
    pub fn call(&self) -> Call<'c, '_> {
        Call::new(self.0.connection, Target::Expression(self.0.raw))
    }

    /// How many results it gives.
    pub fn result_count(&self) -> usize {
        // SAFETY: the program is alive.
        unsafe { ffi::gpuops_program_result_count(self.0.raw) }
    }
}

/// A loaded kernel.
pub struct Kernel<'c> {
    handle: Handle<'c>,
    /// What the compiler said about it.
    pub messages: String,
}

impl<'c> Kernel<'c> {
    pub(crate) fn new(connection: &'c Connection, raw: *mut ffi::Program) -> Self {
        Self { handle: Handle { connection, raw }, messages: connection.output() }
    }

    /// Begins a job. A shared array that is given by `&` is copied, so that the kernel cannot
    /// change it.
    pub fn launch(&self, grid: [u32; 3], block: [u32; 3]) -> Call<'c, '_> {
        let mut call = Call::new(self.handle.connection, Target::Kernel(self.handle.raw));
        (call.options.grid, call.options.block) = (grid, block);
        call
    }

    /// The dtype of a parameter, or of what it points to, where that is known.
    pub fn parameter(&self, index: usize) -> Option<Dtype> {
        // SAFETY: the program is alive.
        Dtype::from_number(unsafe { ffi::gpuops_kernel_parameter(self.handle.raw, index) })
    }
}

/// CUDA C, PTX or cubin.
#[derive(Clone, Debug)]
pub struct Source<'a> {
    /// The code, then the headers.
    files: Vec<(&'a str, &'a [u8])>,
    defines: Vec<&'a str>,
    trusted: bool,
}

impl<'a> Source<'a> {
    /// `name` is what the compiler's messages call it.
    pub fn new(name: &'a str, code: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { files: vec![(name, code.as_ref())], defines: Vec::new(), trusted: false }
    }

    /// A file in the operator's folder of trusted kernels.
    pub fn trusted(name: &'a str) -> Self {
        Self { trusted: true, ..Self::new(name, "") }
    }

    /// Adds a header, under the name that `#include` spells.
    pub fn header(mut self, name: &'a str, code: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.files.push((name, code.as_ref()));
        self
    }

    /// Adds `NAME` or `NAME=VALUE`.
    pub fn define(mut self, definition: &'a str) -> Self {
        self.defines.push(definition);
        self
    }

    /// Adds one of nvcc's options that the daemon allows, such as `--std=c++20`.
    pub fn option(self, option: &'a str) -> Self {
        self.define(option)
    }

    pub(crate) fn lend(&self, to: impl FnOnce(&ffi::Source) -> u32) -> Result<u32> {
        let names = self.files.iter().map(|file| c_string(file.0)).collect::<Result<Vec<_>>>()?;
        let texts = self.defines.iter().map(|&text| c_string(text)).collect::<Result<Vec<_>>>()?;
        let file = |(name, (_, code)): (&CString, &(&str, &[u8]))| ffi::File {
            name: name.as_ptr(),
            data: code.as_ptr(),
            size: code.len(),
        };
        let mut files: Vec<_> = names.iter().zip(&self.files).map(file).collect();
        let defines: Vec<_> = texts.iter().map(|text| text.as_ptr()).collect();
        Ok(to(&ffi::Source {
            size: size_of::<ffi::Source>(),
            code: files.remove(0),
            headers: files.as_ptr(),
            header_count: files.len(),
            defines: defines.as_ptr(),
            define_count: defines.len(),
            trusted: self.trusted,
        }))
    }
}

/// What to compile to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// PTX text.
    Ptx,
    /// A binary for one architecture.
    Cubin,
}

impl Connection {
    /// Begins a job that evaluates an expression. Recent texts stay prepared.
    pub fn eval<'a>(&self, expression: &'a str) -> Call<'_, 'a> {
        Call::new(self, Target::Text(expression))
    }

    /// Parses an expression, to run it many times.
    pub fn prepare(&self, expression: &str) -> Result<Program<'_>> {
        let mut raw = null_mut();
        // SAFETY: the library copies the text.
        self.check(unsafe {
            ffi::gpuops_prepare(self.raw, c_string(expression)?.as_ptr(), &mut raw)
        })?;
        Ok(Program(Handle { connection: self, raw }))
    }

    /// Loads a kernel, by its name as the source spells it: `add`, `gemm<16>`.
    pub fn kernel(&self, source: &Source<'_>, name: &str) -> Result<Kernel<'_>> {
        let (name, mut raw) = (c_string(name)?, null_mut());
        // SAFETY: the library copies the source.
        self.check(source.lend(|source| unsafe {
            ffi::gpuops_kernel_load(self.raw, source, name.as_ptr(), &mut raw)
        })?)?;
        Ok(Kernel::new(self, raw))
    }

    /// Gives the image and the compiler's messages. `arch` is like `sm_90`, or the daemon's GPU's.
    pub fn compile(
        &self,
        source: &Source<'_>,
        format: Format,
        arch: Option<&str>,
    ) -> Result<(Vec<u8>, String)> {
        let (arch, mut image, mut size) = (arch.map(c_string).transpose()?, null(), 0);
        // SAFETY: success sets `image` to `size` bytes, which last until the next call.
        unsafe {
            self.check(source.lend(|source| {
                ffi::gpuops_compile(
                    self.raw,
                    source,
                    format as u32,
                    pointer(&arch),
                    &mut image,
                    &mut size,
                )
            })?)?;
            let image = if size == 0 { &[] } else { std::slice::from_raw_parts(image, size) };
            Ok((image.to_vec(), self.output()))
        }
    }
}
