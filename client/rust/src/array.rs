//! Typed arrays, on the host and on the device.

use crate::error::{c_string, invalid, Result};
use crate::{ffi, Connection, Dtype, Element, Plain, Snapshot};
use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::{size_of, size_of_val};
use std::ptr::{null, null_mut};
use std::slice;

/// Owns one of the library's arrays.
pub(crate) struct Untyped<'c> {
    pub connection: &'c Connection,
    pub raw: *mut ffi::Array,
}

impl Untyped<'_> {
    /// The address of the elements, the dtype's number, and the shape.
    pub fn raw_view(&self) -> Result<(*mut u8, u32, Vec<usize>)> {
        let mut view = ffi::View { data: null_mut(), shape: null(), rank: 0, dtype: 0 };
        // SAFETY: the array is alive, and success sets `shape` to `rank` lengths.
        let shape = unsafe {
            self.connection.check(ffi::gpuops_array_view(self.raw, &mut view))?;
            slice::from_raw_parts(view.shape, view.rank as usize)
        };
        Ok((view.data.cast(), view.dtype, shape.iter().map(|&length| length as usize).collect()))
    }

    /// The address of the elements, and the shape.
    fn view<T: Element>(&self) -> Result<(*mut T, Vec<usize>)> {
        let (data, dtype, shape) = self.raw_view()?;
        match Dtype::from_number(dtype) {
            Some(dtype) if dtype == T::DTYPE => Ok((data.cast(), shape)),
            Some(dtype) => Err(invalid(format!("the array holds {dtype:?}, not {:?}", T::DTYPE))),
            None => Err(invalid("the array's dtype is newer than this crate")),
        }
    }

    fn write<T: Plain>(&self, start: usize, values: &[T]) -> Result<()> {
        let offset = start.saturating_mul(size_of::<T>()) as u64;
        // SAFETY: the slice is borrowed for the call, and not touched after it.
        self.connection.check(unsafe {
            ffi::gpuops_array_write(self.raw, offset, values.as_ptr().cast(), size_of_val(values))
        })
    }

    fn read<T: Plain>(&self, start: usize, values: &mut [T]) -> Result<()> {
        let (offset, size) = (start.saturating_mul(size_of::<T>()) as u64, size_of_val(values));
        // SAFETY: as in `write`, and any bits are a `T`.
        self.connection.check(unsafe {
            ffi::gpuops_array_read(self.raw, offset, values.as_mut_ptr().cast(), size)
        })
    }

    /// For an array that nobody else can change.
    pub fn read_whole<T: Plain>(&self) -> Result<Snapshot<T>> {
        let shape = self.view::<T>()?.1;
        // SAFETY: the array is alive.
        let generation = unsafe { ffi::gpuops_array_generation(self.raw) };
        let mut values = vec![T::default(); shape.iter().product()];
        self.read(0, &mut values)?;
        Ok(Snapshot { values, shape, generation })
    }
}

impl Drop for Untyped<'_> {
    fn drop(&mut self) {
        // A name that was opened twice has an entry for each time.
        let mut shared = self.connection.shared.borrow_mut();
        if let Some(index) = shared.iter().position(|entry| entry.1 == self.raw) {
            shared.swap_remove(index);
        }
        // SAFETY: the library keeps what a job still uses.
        unsafe { ffi::gpuops_array_free(self.raw) }
    }
}

/// Waits for the jobs that use an array that is not empty, as any read does.
pub(crate) fn wait_for_jobs(connection: &Connection, array: *mut ffi::Array) -> Result<()> {
    // SAFETY: the callers' arrays are alive.
    connection.check(unsafe { ffi::gpuops_array_read(array, 0, &mut 0, 1) })
}

/// An array in host memory: a result, or made by [`Connection::host`] or [`Connection::shared`].
pub struct HostArray<'c, T> {
    pub(crate) array: Untyped<'c>,
    pub(crate) data: *mut T,
    shape: Vec<usize>,
}

impl<'c, T: Plain> HostArray<'c, T> {
    pub(crate) fn new(array: Untyped<'c>) -> Result<Self> {
        let (data, shape) = array.view::<T>()?;
        if data.is_null() {
            return Err(invalid("the array is on the device, not on the host"));
        }
        Ok(Self { array, data, shape })
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn length_when_idle(&self) -> Result<usize> {
        let length = self.shape.iter().product();
        if length > 0 {
            wait_for_jobs(self.array.connection, self.array.raw)?;
        }
        Ok(length)
    }

    /// The elements in C order, once the jobs that use the array have ended.
    pub fn as_slice(&self) -> Result<&[T]> {
        // SAFETY: no job uses the array, and one that writes to it would need `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.data, self.length_when_idle()?) })
    }

    /// Like [`as_slice`](Self::as_slice).
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        // SAFETY: no job uses the array, and a new one would have to borrow it.
        Ok(unsafe { slice::from_raw_parts_mut(self.data, self.length_when_idle()?) })
    }

    /// Overwrites elements from number `start` on, once the jobs that use the array have ended.
    pub fn write(&mut self, start: usize, values: &[T]) -> Result<()> {
        self.array.write(start, values)
    }

    /// Fills `values` from element number `start` on, once the jobs that use the array have ended.
    pub fn read(&self, start: usize, values: &mut [T]) -> Result<()> {
        self.array.read(start, values)
    }
}

/// An array in device memory: private to the connection, or named.
pub struct DeviceArray<'c, T> {
    pub(crate) array: Untyped<'c>,
    /// The last view of a named array failed, perhaps because it now has another dtype.
    unchecked: Cell<bool>,
    name: Option<String>,
    element: PhantomData<T>,
}

impl<'c, T: Plain> DeviceArray<'c, T> {
    pub(crate) fn new(array: Untyped<'c>) -> Result<Self> {
        if !array.view::<T>()?.0.is_null() {
            return Err(invalid("the array is on the host, not on the device"));
        }
        Ok(Self { array, unchecked: Cell::new(false), name: None, element: PhantomData })
    }

    /// The length of each axis. For a named array this asks the daemon.
    pub fn shape(&self) -> Result<Vec<usize>> {
        let view = self.array.view::<T>();
        self.unchecked.set(view.is_err());
        Ok(view?.1)
    }

    /// Overwrites elements from number `start` on, counted in C order.
    pub fn write(&self, start: usize, values: &[T]) -> Result<()> {
        self.array.write(start, values)
    }

    /// Fills `values` from element number `start` on. For a named array it fails with
    /// [`Status::Changed`](crate::Status::Changed) once that has been replaced or set since it was
    /// opened, or since the last [`shape`](Self::shape).
    pub fn read(&self, start: usize, values: &mut [T]) -> Result<()> {
        if self.unchecked.get() {
            self.shape()?;
        }
        self.array.read(start, values)
    }

    /// A copy of the elements, in C order.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        Ok(self.snapshot()?.values)
    }

    /// A copy of the array as it was at one moment.
    pub fn snapshot(&self) -> Result<Snapshot<T>> {
        match &self.name {
            Some(name) => self.array.connection.get(name),
            None => self.array.read_whole(),
        }
    }

    /// A private copy on the device.
    pub fn try_clone(&self) -> Result<Self> {
        self.array.connection.eval("x").arg("x", self).out_device().run()?.device(0)
    }
}

pub(crate) fn lengths(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&length| length.try_into().unwrap_or(i64::MAX)).collect()
}

impl Connection {
    fn new_array(&self, place: u32, dtype: Dtype, shape: &[usize]) -> Result<Untyped<'_>> {
        let (shape, mut raw) = (lengths(shape), null_mut());
        // SAFETY: `shape` has at least `rank` lengths.
        self.check(unsafe {
            ffi::gpuops_array_new(
                self.raw,
                place,
                dtype as u32,
                shape.len() as u32,
                shape.as_ptr(),
                &mut raw,
            )
        })?;
        Ok(Untyped { connection: self, raw })
    }

    /// A zeroed array that is copied to and from the GPU. A submitted job can write to it.
    pub fn host<T: Plain>(&self, shape: &[usize]) -> Result<HostArray<'_, T>> {
        HostArray::new(self.new_array(ffi::HOST, T::DTYPE, shape)?)
    }

    /// A zeroed array that the GPU reads and writes in place.
    ///
    /// After a `fork` it is the same memory in both processes, and each waits only for its own
    /// jobs. So the `unsafe` code that forks must see to it that no process holds a slice of it
    /// while another changes it. [`HostArray::read`], [`HostArray::write`] and jobs that take the
    /// array itself need no slice.
    pub fn shared<T: Plain>(&self, shape: &[usize]) -> Result<HostArray<'_, T>> {
        self.list_shared(self.new_array(ffi::SHARED, T::DTYPE, shape)?)
    }

    pub(crate) fn list_shared<'c, T: Plain>(&self, array: Untyped<'c>) -> Result<HostArray<'c, T>> {
        let shared = HostArray::<T>::new(array)?;
        let start = shared.data as usize;
        let end = start + shared.shape.iter().product::<usize>() * size_of::<T>();
        self.shared.borrow_mut().push((start..end, shared.array.raw));
        Ok(shared)
    }

    /// A zeroed array on the device.
    pub fn zeros<T: Plain>(&self, shape: &[usize]) -> Result<DeviceArray<'_, T>> {
        DeviceArray::new(self.new_array(ffi::DEVICE, T::DTYPE, shape)?)
    }

    /// A vector on the device, with these elements.
    pub fn device<T: Plain>(&self, values: &[T]) -> Result<DeviceArray<'_, T>> {
        let array = self.zeros(&[values.len()])?;
        array.write(0, values)?;
        Ok(array)
    }

    /// Follows a name: each job sees the array as it then is.
    pub fn open<T: Plain>(&self, name: &str) -> Result<DeviceArray<'_, T>> {
        let mut raw = null_mut();
        // SAFETY: the library copies the name.
        self.check(unsafe {
            ffi::gpuops_array_open(self.raw, c_string(name)?.as_ptr(), &mut raw)
        })?;
        let array = DeviceArray::new(Untyped { connection: self, raw })?;
        Ok(DeviceArray { name: Some(name.to_owned()), ..array })
    }

    pub(crate) fn read_snapshot<T: Plain>(&self, name: &str) -> Result<Snapshot<T>> {
        let (name, mut raw) = (c_string(name)?, null_mut());
        // SAFETY: there is one name, and room for one array.
        self.check(unsafe { ffi::gpuops_snapshot(self.raw, &name.as_ptr(), 1, &mut raw) })?;
        Untyped { connection: self, raw }.read_whole()
    }
}
