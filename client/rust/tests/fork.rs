//! A fork needs a process of its own, with no other test's threads in it.

use gpuops::{Connection, Result};

extern "C" {
    fn fork() -> i32;
    fn waitpid(pid: i32, status: *mut i32, options: i32) -> i32;
    fn _exit(status: i32) -> !;
}

#[test]
fn a_child_works_on_the_same_shared_array() -> Result<()> {
    let gpu = Connection::new()?;
    let mut shared = gpu.shared::<i32>(&[2])?;
    shared.write(0, &[1, 2])?;
    // SAFETY: neither process holds a slice of the array while the other runs.
    let child = unsafe { fork() };
    if child == 0 {
        let mut seen = [0; 2];
        let outcome = shared
            .read(0, &mut seen)
            .and_then(|()| gpu.eval("x * 10").arg("x", &seen).out(&mut shared).run());
        // SAFETY: it only ends the process.
        unsafe { _exit(outcome.is_err().into()) }
    }
    let mut status = -1;
    // SAFETY: `status` can be written.
    assert_eq!((unsafe { waitpid(child, &mut status, 0) }, status), (child, 0));
    assert_eq!(shared.as_slice()?, [10, 20]);
    Ok(())
}
