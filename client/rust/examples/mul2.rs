//! Doubles 0..100 with a kernel of one's own, which the daemon compiles. It needs a GPU.

use gpuops::{Connection, Source};

fn main() -> gpuops::Result<()> {
    let gpu = Connection::new()?;
    let source = Source::new("mul2.cu", include_str!("../../examples/mul2.cu"));
    let mul2 = gpu.kernel(&source, "mul2")?;

    let mut numbers: Vec<i32> = (0..100).collect();
    let count = numbers.len();
    mul2.launch([count.div_ceil(32) as u32, 1, 1], [32, 1, 1])
        .param(&mut numbers)
        .param(count)
        .run()?;
    println!("{numbers:?}");
    Ok(())
}
