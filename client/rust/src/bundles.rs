//! Bundles and functions.

use crate::call::Target;
use crate::connection::pointer;
use crate::error::{c_string, Result};
use crate::value::Lowering;
use crate::{ffi, Call, Connection, Value};
use std::mem::size_of;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null;

/// The expression that calls the variable `f` on the variables `a0`, `a1` and so on.
pub(crate) fn call_text<'a>(
    keywords: impl Iterator<Item = Option<&'a str>>,
    result_count: usize,
) -> String {
    let escape = |c: char| match c {
        '\0'..='\x1f' | '"' | '\\' => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    };
    let arguments = keywords.enumerate().map(|(i, keyword)| match keyword {
        Some(keyword) => format!(", \"{}\"=a{i}", keyword.chars().map(escape).collect::<String>()),
        None => format!(", a{i}"),
    });
    let call = format!("call(f{})", arguments.collect::<String>());
    let results = (0..result_count).map(|i| format!("r{i}")).collect::<Vec<_>>().join(", ");
    if result_count > 1 {
        format!("{results} = {call}; {results}")
    } else {
        call
    }
}

impl Connection {
    /// Begins a job that calls a named function. Give arguments by position with [`Call::param`],
    /// and then by name with [`Call::arg`]. Where it has several results, say where each goes.
    pub fn call<'a>(&self, name: &'a str) -> Call<'_, 'a> {
        Call::new(self, Target::Function(name))
    }

    /// Creates or replaces a bundle: these arrays, by key.
    pub fn put_bundle<'a>(
        &self,
        name: &str,
        arrays: impl IntoIterator<Item = (&'a str, Value<'a>)>,
    ) -> Result<()> {
        self.put_definition(name, None, &[], arrays)
    }

    /// Creates or replaces a function, whose text reads its parameters and its arrays.
    pub fn define<'a>(
        &self,
        name: &str,
        expression: &str,
        parameters: &[&str],
        arrays: impl IntoIterator<Item = (&'a str, Value<'a>)>,
    ) -> Result<()> {
        self.put_definition(name, Some(expression), parameters, arrays)
    }

    fn put_definition<'a>(
        &self,
        name: &str,
        expression: Option<&str>,
        parameters: &[&str],
        arrays: impl IntoIterator<Item = (&'a str, Value<'a>)>,
    ) -> Result<()> {
        let mut lowering = Lowering::new(self);
        let arrays = arrays.into_iter().map(|(key, value)| lowering.argument(Some(key), value));
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let expression = expression.map(c_string).transpose()?;
        let names = parameters.iter().map(|&name| c_string(name)).collect::<Result<Vec<_>>>()?;
        let parameters: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let definition = ffi::Definition {
            size: size_of::<ffi::Definition>(),
            arrays: arrays.as_ptr(),
            array_count: arrays.len(),
            expression: pointer(&expression),
            parameters: parameters.as_ptr(),
            parameter_count: parameters.len(),
            results: null(),
            result_count: 0,
        };
        // SAFETY: the values borrow their memory until `finish` has returned.
        lowering.finish(unsafe {
            ffi::gpuops_define(self.raw, c_string(name)?.as_ptr(), &definition, null())
        })
    }

    /// Creates or replaces a bundle or a function, from one safetensors file.
    pub fn load(&self, name: &str, path: impl AsRef<Path>) -> Result<()> {
        let path = c_string(path.as_ref().as_os_str().as_bytes())?;
        // SAFETY: the texts outlive the call.
        self.check(unsafe {
            ffi::gpuops_load(self.raw, c_string(name)?.as_ptr(), path.as_ptr(), null())
        })
    }
}
