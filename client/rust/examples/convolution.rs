//! Blurs an image in two passes that are one job, from a module whose constant is set once. It
//! needs a GPU.

use gpuops::{Connection, Source};

const SIDE: usize = 5;

fn main() -> gpuops::Result<()> {
    let gpu = Connection::new()?;
    let code = include_str!("../../examples/convolution.cu");
    let module = gpu.module(&Source::new("convolution.cu", code))?;
    module.set("weights", &[0f32, 1., 2., 1., 0.])?;
    println!("{:?}", module.get::<f32>("weights")?);

    let (rows, columns) = (module.kernel("convolve_rows")?, module.kernel("convolve_columns")?);
    let mut image = [0f32; SIDE * SIDE];
    image[SIDE * SIDE / 2] = 1.;
    let between = gpu.zeros::<f32>(&[SIDE, SIDE])?;
    let blurred = gpu.zeros::<f32>(&[SIDE, SIDE])?;
    let (grid, block) = ([1, 1, 1], [8, 8, 1]);
    let blur = |image| {
        let first = rows.launch(grid, block).param(image).param(&between);
        let second = columns.launch(grid, block).param(&between).param(&blurred);
        gpu.sequence().then(first.param(SIDE).param(SIDE)).then(second.param(SIDE).param(SIDE))
    };
    blur(gpuops::Value::from(&image)).run()?;
    println!("{:?}", &blurred.to_vec()?[2 * SIDE..3 * SIDE]);
    // Once more, without waiting.
    let job = blur((&blurred).into()).submit()?;
    job.wait()?;
    println!("{:?}", &blurred.to_vec()?[2 * SIDE..3 * SIDE]);
    Ok(())
}
