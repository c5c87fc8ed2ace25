//! Collections, against the daemon at `$GPUOPS_SOCKET`.

use gpuops::{Column, Connection, Dtype, Field, Metric, Result, Status, Value};

#[test]
fn records_are_changed_and_found() -> Result<()> {
    let gpu = Connection::new()?;
    let columns = [
        Column::text("id", 4),
        Column::new("vector", Dtype::F32, &[2]),
        Column::new("year", Dtype::I16, &[]),
    ];
    let docs = gpu.collection("rust-docs", &columns)?;
    assert_eq!(gpu.collection("rust-docs", &[])?.columns(), columns);
    docs.upsert([
        ("id", Field::texts(&["a", "é", "c", "a"])),
        ("vector", Value::shaped(&[9f32, 9., 0., 2., 3., 4., 1., 0.], &[4, 2]).into()),
        ("year", (&[1, 2, 3, 4]).into()),
    ])?;
    assert_eq!(docs.len()?, 3);
    assert_eq!(docs.get(Field::texts(&["c", "a"]), &["year"])?.column::<i16>("year")?, [3, 4]);

    let search = docs.search("vector", Value::shaped(&[0f32, 2., 1., 0.], &[2, 2]), 5);
    let hits = search.metric(Metric::L2).filter("id != x").arg("x", "c").select(&["year"]).run()?;
    assert_eq!(hits.texts("id")?, ["é", "a", "a", "é"]);
    assert_eq!(hits.queries, [0, 0, 1, 1]);
    assert_eq!(hits.column::<i16>("year")?, [2, 4, 4, 2]);

    assert_eq!(docs.delete(Field::texts(&["c", "x"]))?, 1);
    assert_eq!(docs.get("c", &[]).err().map(|error| error.status), Some(Status::NotFound));
    assert!(docs.get_found("c", &["year"])?.column::<i16>("year")?.is_empty());
    assert_eq!(docs.delete("too long").err().map(|error| error.status), Some(Status::Invalid));
    let total = gpu.eval(r#"sum(c["year"])"#).arg("c", Value::named("rust-docs"));
    assert_eq!(total.to_vec::<i64>()?, [6]);
    gpu.remove("rust-docs")
}
