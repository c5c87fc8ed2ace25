//! The crate against the daemon at `$GPUOPS_SOCKET`. tests/system/test_rust.py starts one.

use gpuops::{Bool, Connection, Metric, Options, Result, Source, Status, Value};
use std::time::Duration;

fn status<T>(outcome: Result<T>) -> Option<Status> {
    outcome.err().map(|error| error.status)
}

#[test]
fn results_go_to_each_place() -> Result<()> {
    let gpu = Connection::new()?;
    let x = gpu.device(&[1i64, 2, 3, 4])?;
    let mut doubled = [0i64; 4];
    let program = gpu.prepare("x * 2, x + n, x > 2")?;
    let mut results =
        program.call().arg("x", &x).arg("n", 10).out(&mut doubled).out_device().run()?;
    assert_eq!(doubled, [2, 4, 6, 8]);
    assert_eq!(results.device::<i64>(1)?.to_vec()?, [11, 12, 13, 14]);
    assert_eq!(results.host::<Bool>(2)?.as_slice()?, [0, 0, 1, 1].map(Bool));
    assert_eq!(status(results.host::<i64>(0)), Some(Status::Invalid));

    let matrix = Value::shaped(&[1f32, 2., 3., 4., 5., 6.], &[2, 3]);
    let transposed = gpu.eval("m.T").arg("m", matrix).run()?.host::<f32>(0)?;
    assert_eq!(transposed.shape(), [3, 2]);
    assert_eq!(transposed.as_slice()?, [1., 4., 2., 5., 3., 6.]);
    Ok(())
}

#[test]
fn mistakes_are_errors() -> Result<()> {
    let gpu = Connection::new()?;
    let x = [1i32, 2, 3];
    let call = || gpu.eval("x + 1");
    let outcomes = [
        status(call().arg("x", &x).to_vec::<f32>()),
        status(call().arg("x", Value::shaped(&x, &[2, 2])).run()),
        status(call().arg("x", &x).out(&x).run()),
        status(call().arg("x", &x).out(&mut [0i32; 3]).submit()),
        status(call().arg("x", &Connection::new()?.device(&x)?).run()),
        status(gpu.eval("x +").run()),
        status(gpu.eval("x\0").run()),
    ];
    assert_eq!(outcomes, [Some(Status::Invalid); 7]);
    let nowhere =
        Options { socket: Some(gpu.socket().with_extension("absent")), ..Options::default() };
    assert_eq!(status(Connection::with(nowhere)), Some(Status::NoDaemon));
    assert!(gpu.kernel(&Source::new("bad.cu", "not a kernel"), "f").is_err());
    Ok(())
}

#[test]
fn a_forgotten_job_is_waited_for_and_borrows_nothing() -> Result<()> {
    const LENGTH: usize = 1 << 20;
    let gpu = Connection::new()?;
    for mut y in [gpu.shared::<i32>(&[LENGTH])?, gpu.host(&[LENGTH])?] {
        let x = vec![20; LENGTH];
        std::mem::forget(gpu.eval("x + 1").arg("x", &x).out(&mut y).submit()?);
        drop(x);
        assert!(y.as_slice()?.iter().all(|&element| element == 21));
    }
    Ok(())
}

#[test]
fn a_dropped_job_is_waited_for() -> Result<()> {
    let gpu = Connection::new()?;
    let mut y = gpu.shared::<i64>(&[1 << 20])?;
    drop(gpu.eval("sort(-arange(1048576))").out(&mut y).submit()?);
    assert_eq!(y.as_slice()?[0], -1048575);
    Ok(())
}

#[test]
fn jobs_overlap_and_a_connection_moves_between_threads() -> Result<()> {
    let gpu = Connection::new()?;
    let worker = std::thread::spawn(move || -> Result<()> {
        gpu.fd()?;
        let program = gpu.prepare("x * x")?;
        let jobs = (0..100i32).map(|n| program.call().arg("x", &[n]).submit());
        for (n, job) in (0..).zip(jobs.collect::<Result<Vec<_>>>()?) {
            assert!(job.ends_within(Duration::from_secs(60)));
            assert_eq!(job.wait()?.host::<i32>(0)?.as_slice()?, [n * n]);
        }
        gpu.process()
    });
    worker.join().expect("the worker panicked")
}

#[test]
fn named_arrays_change_and_are_searched() -> Result<()> {
    let mut gpu = Connection::new()?;
    gpu.put([("vectors", Value::shaped(&[1f32, 0., 0., 1.], &[2, 2]))])?;
    gpu.put_device("tenants", gpu.device(&[7i32, 7])?)?;
    assert_eq!(status(gpu.put_if_absent([("tenants", (&[0i32]).into())])), Some(Status::Exists));
    let row = Value::shaped(&[3f32, 4.], &[1, 2]);
    assert_eq!(gpu.append([("vectors", row), ("tenants", (&[7i32]).into())])?, 2);
    gpu.set("tenants", &[0], &[8i32])?;
    gpu.share("vectors", "all")?;
    gpu.put_temporary([("passing", (&[0i32]).into())])?;
    gpu.sync()?;
    let listed = gpu.query("arrays")?;
    assert!(listed.contains(r#""state":"temporary""#) && listed.contains(r#""state":"saved""#));
    gpu.remove("passing")?;
    gpu.disconnect();

    assert_eq!(gpu.open::<i32>("tenants")?.to_vec()?, [8, 7, 7]);
    let search = gpu.search(Value::named("vectors"), &[0f32, 0.], 3).metric(Metric::L2);
    let found =
        search.filter("tenant == t").arg("tenant", Value::named("tenants")).arg("t", 7).run()?;
    assert_eq!((&found.rows[..], &found.scores[..2]), (&[1, 2, -1][..], &[1., 5.][..]));
    let bits = Value::shaped(&[1u8, 255, 7, 0, 3, 0], &[3, 2]);
    let search = gpu.search(bits, &[0u8], 3).metric(Metric::Hamming).columns(1);
    let search = search.mask(&[true, true, false]).bias(&[4f32, 0., 0.]);
    let found = search.run_with_ids::<u16>(&[10u16, 20, 30])?;
    assert_eq!((&found.rows[..], &found.scores[..2]), (&[20, 10, u16::MAX][..], &[3., 5.][..]));
    assert!(gpu.query("arrays")?.contains("vectors"));
    gpu.remove("vectors")?;
    gpu.remove("tenants")?;
    assert_eq!(status(gpu.open::<f32>("vectors")), Some(Status::NotFound));
    Ok(())
}

#[test]
fn a_conditional_put_loses_no_update() -> Result<()> {
    let gpu = Connection::new()?;
    gpu.put_if([("count", (&[0i64]).into(), 0)])?;
    let add_fifty = || -> Result<()> {
        let gpu = Connection::new()?;
        let mut added = 0;
        while added < 50 {
            let outcome = gpu.get::<i64>("count").and_then(|read| {
                gpu.put_if([("count", (&[read.values[0] + 1]).into(), read.generation)])
            });
            match outcome {
                Err(error) if error.status == Status::Changed => {}
                outcome => added += outcome.map(|()| 1)?,
            }
        }
        Ok(())
    };
    for worker in [(); 4].map(|()| std::thread::spawn(add_fifty)) {
        worker.join().expect("a worker panicked")?;
    }
    let read = gpu.get::<i64>("count")?;
    assert_eq!((&read.values[..], &read.shape[..]), (&[200][..], &[1][..]));

    assert_eq!(gpu.append_if([("count", (&[7i64]).into(), read.generation)])?, 1);
    let outcomes = [
        status(gpu.put_if([("count", (&[0i64]).into(), 0)])),
        status(gpu.append_if([("count", (&[8i64]).into(), read.generation)])),
        status(gpu.set_if("count", &[0], &[9i64], read.generation)),
    ];
    assert_eq!(outcomes, [Some(Status::Changed); 3]);
    gpu.set_if("count", &[0], &[1i64], gpu.get::<i64>("count")?.generation)?;
    assert_eq!(gpu.get::<i64>("count")?.values, [1, 7]);
    gpu.remove("count")
}

#[test]
fn copies_are_apart_and_64_bit_values_exact() -> Result<()> {
    const IDS: [u64; 2] = [(1 << 63) + 5, 12345678901234567];
    let gpu = Connection::new()?;
    let original = gpu.device(&IDS)?;
    original.try_clone()?.write(0, &[0])?;
    assert_eq!(original.to_vec()?, IDS);

    gpu.put([("ids", (&original).into())])?;
    gpu.append([("ids", (&IDS).into())])?;
    assert_eq!(gpu.get::<u64>("ids")?.values, [IDS, IDS].concat());
    let equal = gpu.eval("x == n").arg("x", &[IDS[0] - 1, IDS[0]]).arg("n", IDS[0]).to_vec()?;
    assert_eq!([Bool(0), Bool(1)], equal[..]);
    assert_eq!(
        gpu.eval("x + n").arg("x", &IDS).arg("n", IDS.len()).to_vec::<u64>()?[0],
        IDS[0] + 2
    );
    gpu.remove("ids")
}

#[test]
fn a_name_is_never_read_as_another_dtype() -> Result<()> {
    let gpu = Connection::new()?;
    gpu.put([("retyped", (&[1i32]).into())])?;
    let array = gpu.open::<i32>("retyped")?;
    gpu.put([("retyped", (&[1f32]).into())])?;
    assert_eq!(status(array.shape()), Some(Status::Invalid));
    assert_eq!(status(array.read(0, &mut [0])), Some(Status::Invalid));
    gpu.remove("retyped")
}

#[test]
fn an_array_stays_with_its_connection() -> Result<()> {
    let (gpu, other) = (Connection::new()?, Connection::new()?);
    other.put([("foreign", (&[1i32]).into())])?;
    let (named, mut shared) = (other.open::<i32>("foreign")?, other.shared::<i32>(&[1])?);
    let outcomes = [
        status(gpu.eval("x + 1").arg("x", &named).run()),
        status(gpu.eval("x + 1").arg("x", &shared).submit()),
        status(gpu.eval("x + 1").arg("x", &[1]).out(&mut shared).run()),
        status(gpu.put_device("foreign", other.device(&[2i32])?)),
    ];
    assert_eq!(outcomes, [Some(Status::Invalid); 4]);
    other.remove("foreign")
}

#[test]
fn functions_and_bundles() -> Result<()> {
    let gpu = Connection::new()?;
    let text = r#"x * w, parameters["b.\"1"] + 1"#;
    gpu.define("scale", text, &["x", "b.\"1"], [("w", Value::from(&[2i32, 3]))])?;
    let call = || gpu.call("scale").param(&[10i32, 20]).arg("b.\"1", 4).out_host().out_host();
    for mut results in [call().run()?, call().submit()?.wait()?] {
        assert_eq!(results.host::<i32>(0)?.as_slice()?, [20, 60]);
        assert_eq!(results.host::<i64>(1)?.as_slice()?, [5]);
    }
    assert_eq!(status(gpu.call("scale").param(1).run()), Some(Status::Invalid));

    let member = |name| gpu.eval(r#"w["k"]"#).arg("w", Value::named(name)).to_vec::<u8>();
    gpu.put_bundle("made", [("k", Value::from(&[7u8]))])?;
    assert_eq!(member("made")?, [7]);
    let header = r#"{"k":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#.as_bytes();
    let path = std::env::temp_dir().join(format!("gpuops-{}.safetensors", std::process::id()));
    std::fs::write(&path, [&(header.len() as u64).to_le_bytes(), header, &[9]].concat()).unwrap();
    let loaded = gpu.load("loaded", &path);
    std::fs::remove_file(&path).unwrap();
    loaded?;
    assert_eq!(member("loaded")?, [9]);
    Ok(())
}

#[test]
fn memory_is_used_in_place() -> Result<()> {
    let (gpu, other) = (Connection::new()?, Connection::new()?);
    // SAFETY: no slice of either is held.
    let (mut first, second) = unsafe {
        (gpu.shared_named::<i32>("ring", &[2])?, other.shared_named::<i32>("ring", &[2])?)
    };
    first.write(0, &[4, 5])?;
    let mut values = [0; 2];
    second.read(0, &mut values)?;
    assert_eq!(values, [4, 5]);
    gpu.remove("ring")?;

    gpu.put([("lent", Value::from(&values[..]))])?;
    let loan = gpu.borrow("lent", None)?;
    gpu.remove("lent")?;
    assert_eq!((loan.shape(), loan.slabs().len(), loan.offset()), (&[2][..], 1, 0));
    Ok(())
}

#[test]
fn a_slice_of_structs_is_its_bytes() -> Result<()> {
    #[derive(Clone, Copy, Debug, PartialEq)]
    #[repr(C)]
    struct Pair(u16, u16);

    let gpu = Connection::new()?;
    let (given, mut copied) = ([Pair(1, 2), Pair(300, 4)], [Pair(0, 0); 2]);
    // SAFETY: a Pair has no padding, and any bits are one.
    let (from, to) = unsafe { (Value::structs(&given), Value::structs_mut(&mut copied)) };
    gpu.eval("x").arg("x", from).out(to).run()?;
    assert_eq!(copied, given);
    Ok(())
}
