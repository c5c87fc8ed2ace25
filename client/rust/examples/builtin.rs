//! Doubles 0..100 and adds two vectors with built-in operations, on any backend.

fn main() -> gpuops::Result<()> {
    let gpu = gpuops::Connection::new()?;

    let numbers: Vec<i32> = (0..100).collect();
    let doubled: Vec<i32> = gpu.eval("mul2(x)").arg("x", &numbers).to_vec()?;
    println!("{doubled:?}");

    let (a, b) = ([1.0f32, 2.0, 3.0], [0.5f32, 0.25, 0.125]);
    let mut sum = [0.0f32; 3];
    gpu.eval("vector_add(a, b)").arg("a", &a).arg("b", &b).out(&mut sum).run()?;
    println!("{sum:?}");
    Ok(())
}
