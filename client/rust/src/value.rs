//! A job's arguments and results, and their form in the C API.

use crate::array::{lengths, wait_for_jobs};
use crate::error::{c_string, invalid, Result, Status};
use crate::{ffi, Connection, DeviceArray, Dtype, Element, HostArray, Plain};
use std::any::Any;
use std::marker::PhantomData;
use std::mem::{size_of, size_of_val};
use std::slice;

enum Kind<'a> {
    Slice {
        data: *mut u8,
        length: usize,
        size: usize,
        dtype: Dtype,
    },
    /// `elements` is set for one on the host.
    Array {
        raw: *mut ffi::Array,
        elements: Option<Box<Value<'a>>>,
    },
    Named(&'a str),
    Bytes(Vec<u8>, Option<Dtype>),
    Other(u32, ffi::Payload),
}

/// An argument, or the place for a result.
///
/// It converts from slices, vectors and arrays, by `&` to be read and by `&mut` to be written too,
/// and from numbers and `bool`, which are weak: they adopt the dtype that they meet.
pub struct Value<'a> {
    kind: Kind<'a>,
    shape: Option<Vec<usize>>,
    access: u32,
    borrow: PhantomData<&'a mut ()>,
}

impl<'a> Value<'a> {
    fn new(kind: Kind<'a>, access: u32) -> Self {
        Self { kind, shape: None, access, borrow: PhantomData }
    }

    fn memory<T: Element>(data: *mut T, length: usize, access: u32) -> Self {
        let size = length * size_of::<T>();
        Self::new(Kind::Slice { data: data.cast(), length, size, dtype: T::DTYPE }, access)
    }

    pub(crate) fn fresh(kind: u32) -> Self {
        Self::new(Kind::Other(kind, ffi::Payload { natural: 0 }), ffi::INOUT)
    }

    /// A named array. As a result, a put.
    pub fn named(name: &'a str) -> Self {
        Self::new(Kind::Named(name), ffi::INOUT)
    }

    /// A slice with a shape; without one it is a vector.
    pub fn shaped(slice: impl Into<Self>, shape: &[usize]) -> Self {
        Self { shape: Some(shape.to_vec()), ..slice.into() }
    }

    /// A kernel's parameter that it only writes, which spares the upload. A slice starts zeroed.
    pub fn output(array: impl Into<Self>) -> Self {
        let value = array.into();
        Self { access: if value.access == ffi::IN { ffi::IN } else { ffi::OUT }, ..value }
    }

    /// A kernel's scalar parameter, which must have exactly this type.
    pub fn scalar<T: Element>(value: T) -> Self {
        // SAFETY: an element has no padding.
        let bytes =
            unsafe { slice::from_raw_parts((&value as *const T).cast(), size_of_val(&value)) };
        Self::new(Kind::Bytes(bytes.to_vec(), Some(T::DTYPE)), ffi::IN)
    }

    /// A kernel's array of structs, which it only reads.
    ///
    /// # Safety
    /// `T` has no padding.
    pub unsafe fn structs<T: Copy>(values: &'a [T]) -> Self {
        Self::memory(values.as_ptr().cast::<u8>().cast_mut(), size_of_val(values), ffi::IN)
    }

    /// A kernel's array of structs, which it may write.
    ///
    /// # Safety
    /// `T` has no padding, and whatever the kernel writes is a valid `T`.
    pub unsafe fn structs_mut<T: Copy>(values: &'a mut [T]) -> Self {
        let size = size_of_val(values);
        Self::memory(values.as_mut_ptr().cast::<u8>(), size, ffi::INOUT)
    }

    /// A kernel's struct parameter.
    pub fn bytes(bytes: &[u8]) -> Self {
        Self::new(Kind::Bytes(bytes.to_vec(), None), ffi::IN)
    }
}

impl<'a, T: Element> From<&'a [T]> for Value<'a> {
    fn from(values: &'a [T]) -> Self {
        Self::memory(values.as_ptr().cast_mut(), values.len(), ffi::IN)
    }
}

impl<'a, T: Plain> From<&'a mut [T]> for Value<'a> {
    fn from(values: &'a mut [T]) -> Self {
        Self::memory(values.as_mut_ptr(), values.len(), ffi::INOUT)
    }
}

macro_rules! from_slice_owner {
    ($owner:ty $(, $length:ident)?) => {
        impl<'a, T: Element $(, const $length: usize)?> From<&'a $owner> for Value<'a> {
            fn from(values: &'a $owner) -> Self {
                values.as_slice().into()
            }
        }

        impl<'a, T: Plain $(, const $length: usize)?> From<&'a mut $owner> for Value<'a> {
            fn from(values: &'a mut $owner) -> Self {
                values.as_mut_slice().into()
            }
        }
    };
}
from_slice_owner!(Vec<T>);
from_slice_owner!([T; N], N);

macro_rules! from_number {
    ($($number:ty: $kind:ident $field:ident),*) => {$(
        impl From<$number> for Value<'_> {
            fn from(number: $number) -> Self {
                Self::new(Kind::Other(ffi::$kind, ffi::Payload { $field: number.into() }), ffi::IN)
            }
        }
    )*};
}
from_number!(i32: INT integer, u32: INT integer, i64: INT integer, u64: UINT natural);
from_number!(f32: FLOAT real, f64: FLOAT real, bool: TRUTH truth);

impl From<usize> for Value<'_> {
    fn from(number: usize) -> Self {
        (number as u64).into()
    }
}

impl<'a, T: Plain> From<&'a DeviceArray<'_, T>> for Value<'a> {
    fn from(array: &'a DeviceArray<'_, T>) -> Self {
        Self::new(Kind::Array { raw: array.array.raw, elements: None }, ffi::INOUT)
    }
}

impl<'a, T: Plain> From<&'a HostArray<'_, T>> for Value<'a> {
    fn from(array: &'a HostArray<'_, T>) -> Self {
        let elements = Self::memory(array.data, array.shape().iter().product(), ffi::IN);
        let elements = Some(Box::new(Self::shaped(elements, array.shape())));
        Self::new(Kind::Array { raw: array.array.raw, elements }, ffi::IN)
    }
}

impl<'a, T: Plain> From<&'a mut HostArray<'_, T>> for Value<'a> {
    fn from(array: &'a mut HostArray<'_, T>) -> Self {
        Self::new(Kind::Array { raw: array.array.raw, elements: None }, ffi::INOUT)
    }
}

/// Makes C values, and holds what they point to.
pub(crate) struct Lowering<'c> {
    connection: &'c Connection,
    /// The job outlives the borrows of its values.
    pub submitted: bool,
    /// The job can write to any shared array that it is given.
    pub kernel: bool,
    owned: Vec<Box<dyn Any>>,
    /// Shared arrays that borrowed slices lie in.
    borrowed: Vec<*mut ffi::Array>,
}

impl<'c> Lowering<'c> {
    pub fn new(connection: &'c Connection) -> Self {
        Self {
            connection,
            submitted: false,
            kernel: false,
            owned: Vec::new(),
            borrowed: Vec::new(),
        }
    }

    pub fn keep<T: 'static>(&mut self, values: Vec<T>) -> *const T {
        let address = values.as_ptr();
        self.owned.push(Box::new(values));
        address
    }

    pub fn text(&mut self, text: &str) -> Result<*const std::ffi::c_char> {
        Ok(self.keep(c_string(text)?.into_bytes_with_nul()).cast())
    }

    fn slice(&mut self, data: *mut u8, size: usize, access: u32) -> Result<*mut u8> {
        if self.submitted && access != ffi::IN {
            return Err(invalid("a submitted job cannot write to a slice: give it a HostArray"));
        }
        let shared = self.connection.shared_at(data as usize);
        if self.submitted || (self.kernel && shared.is_some() && access == ffi::IN) {
            // SAFETY: the value still borrows the slice.
            return Ok(self.keep(unsafe { slice::from_raw_parts(data, size) }.to_vec()).cast_mut());
        }
        self.borrowed.extend(shared);
        Ok(data)
    }

    pub fn argument(&mut self, name: Option<&str>, value: Value<'_>) -> Result<ffi::Value> {
        let name = name.map_or(Ok(std::ptr::null()), |name| self.text(name))?;
        if value.shape.is_some() && !matches!(value.kind, Kind::Slice { .. }) {
            return Err(invalid("only a slice can be given a shape"));
        }
        let (kind, payload) = match value.kind {
            Kind::Slice { data, length, size, dtype } => {
                let shape = value.shape.unwrap_or_else(|| vec![length]);
                if shape.iter().try_fold(1usize, |count, &axis| count.checked_mul(axis))
                    != Some(length)
                {
                    return Err(invalid(format!("shape {shape:?} does not fit {length} elements")));
                }
                let memory = ffi::View {
                    data: self.slice(data, size, value.access)?.cast(),
                    shape: self.keep(lengths(&shape)),
                    rank: shape.len().try_into().unwrap_or(u32::MAX),
                    dtype: dtype as u32,
                };
                (ffi::MEMORY, ffi::Payload { memory })
            }
            Kind::Array { raw, elements: Some(elements) } if self.kernel && self.is_shared(raw) => {
                wait_for_jobs(self.connection, raw)?;
                return Ok(ffi::Value { name, ..self.argument(None, *elements)? });
            }
            Kind::Array { raw, .. } => (ffi::ARRAY, ffi::Payload { array: raw }),
            Kind::Named(named) => (ffi::NAMED, ffi::Payload { named: self.text(named)? }),
            Kind::Bytes(bytes, dtype) => {
                let (size, dtype) = (bytes.len(), dtype.map_or(0, |dtype| dtype as u32));
                (
                    ffi::BYTES,
                    ffi::Payload { bytes: ffi::Bytes { data: self.keep(bytes), size, dtype } },
                )
            }
            Kind::Other(kind, payload) => (kind, payload),
        };
        Ok(ffi::Value { name, kind, access: value.access, payload })
    }

    fn is_shared(&self, raw: *mut ffi::Array) -> bool {
        self.connection.shared.borrow().iter().any(|entry| entry.1 == raw && !entry.0.is_empty())
    }

    pub fn result(&mut self, value: Value<'_>) -> Result<ffi::Value> {
        if value.access == ffi::IN {
            return Err(invalid("a result needs an array that can be written: pass it by &mut"));
        }
        self.argument(None, value)
    }

    /// Ends a blocking call. A job goes on after a timeout, so the borrow of a slice that it uses
    /// in place must go on too.
    pub fn finish(&self, status: u32) -> Result<()> {
        let outcome = self.connection.check(status);
        for &array in self.borrowed.iter().filter(|_| outcome.is_err()) {
            while wait_for_jobs(self.connection, array)
                .is_err_and(|error| matches!(error.status, Status::Timeout | Status::Interrupted))
            {
            }
        }
        outcome
    }
}
