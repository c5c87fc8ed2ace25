//! Memory that this process uses in place: loans, and named shared arrays.

use crate::array::Untyped;
use crate::error::{c_string, Result};
use crate::{ffi, Connection, Dtype, HostArray, Plain};
use std::ffi::CStr;
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};
use std::slice;

/// The device memory of a named array. It outlives the name and the connection.
pub struct Loan(*mut ffi::Loan);

impl Loan {
    fn raw(&self) -> &ffi::Loan {
        // SAFETY: it is alive and unchanged until the drop, as is all that it points to.
        unsafe { &*self.0 }
    }

    /// The GPU's UUID; empty on the CPU backend, whose slabs are for `mmap`.
    pub fn device(&self) -> &CStr {
        // SAFETY: see `raw`.
        unsafe { CStr::from_ptr(self.raw().device) }
    }

    /// Descriptors for `cuMemImportFromShareableHandle`, with their sizes, to be mapped end to end.
    pub fn slabs(&self) -> Vec<(BorrowedFd<'_>, u64)> {
        let raw = self.raw();
        // SAFETY: see `raw`.
        let slab =
            |i| unsafe { (BorrowedFd::borrow_raw(*raw.slabs.add(i)), *raw.slab_sizes.add(i)) };
        (0..raw.slab_count).map(slab).collect()
    }

    /// Of the first element, in bytes.
    pub fn offset(&self) -> u64 {
        self.raw().offset
    }

    /// `None` if it is newer than this crate.
    pub fn dtype(&self) -> Option<Dtype> {
        Dtype::from_number(self.raw().view.dtype)
    }

    /// The elements are in C order.
    pub fn shape(&self) -> &[i64] {
        // SAFETY: see `raw`.
        unsafe { slice::from_raw_parts(self.raw().view.shape, self.raw().view.rank as usize) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        unsafe { ffi::gpuops_loan_end(self.0) }
    }
}

impl Connection {
    /// Borrows one of this user's names, or with a `key` one array of a bundle.
    pub fn borrow(&self, name: &str, key: Option<&str>) -> Result<Loan> {
        let (name, key) = (c_string(name)?, key.map(c_string).transpose()?);
        let payload = ffi::Payload { named: name.as_ptr() };
        let value = ffi::Value { name: null(), kind: ffi::NAMED, access: ffi::IN, payload };
        let (key, mut raw) = (key.as_ref().map_or(null(), |key| key.as_ptr()), null_mut());
        // SAFETY: the texts outlive the call.
        self.check(unsafe { ffi::gpuops_borrow(self.raw, &value, key, &mut raw) })?;
        Ok(Loan(raw))
    }

    /// A shared array that all of this user's processes can open. It is created if there is none.
    ///
    /// # Safety
    ///
    /// Nobody may hold a slice of it while another array or process of that name changes it.
    pub unsafe fn shared_named<T: Plain>(
        &self,
        name: &str,
        shape: &[usize],
    ) -> Result<HostArray<'_, T>> {
        let lengths: Vec<i64> = shape.iter().map(|&length| length as i64).collect();
        let (name, rank, mut raw) = (c_string(name)?, lengths.len() as u32, null_mut());
        // SAFETY: the library copies the name and the shape.
        self.check(unsafe {
            let dtype = T::DTYPE as u32;
            ffi::gpuops_shared_open(
                self.raw,
                name.as_ptr(),
                dtype,
                rank,
                lengths.as_ptr(),
                &mut raw,
            )
        })?;
        self.list_shared(Untyped { connection: self, raw })
    }
}
