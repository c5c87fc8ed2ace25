//! Finds libgpuops: in `$GPUOPS_LIB_DIR`, else in this checkout's build, else by pkg-config.

use std::{env, path::PathBuf, process::Command};

fn from_pkg_config() -> Option<PathBuf> {
    let output = Command::new("pkg-config").args(["--variable=libdir", "gpuops"]).output().ok()?;
    let folder = String::from_utf8(output.stdout).ok()?;
    output.status.success().then(|| folder.trim_end().replace("\\ ", " ").into())
}

fn main() {
    println!("cargo:rerun-if-env-changed=GPUOPS_LIB_DIR");
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_PATH");
    let checkout = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../..");
    let builds = ["build/lib", "build-demo/lib"].map(|build| checkout.join(build));
    let folder = env::var_os("GPUOPS_LIB_DIR")
        .map(PathBuf::from)
        .or_else(|| builds.into_iter().find(|build| build.join("libgpuops.so").exists()))
        .or_else(from_pkg_config)
        .and_then(|folder| folder.canonicalize().ok())
        .expect("libgpuops was not found: build or install gpuops, or set GPUOPS_LIB_DIR");
    println!("cargo:rustc-link-search=native={}", folder.display());
    println!("cargo:rustc-link-lib=gpuops");
    // Cargo applies this to this crate's own examples and tests only.
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", folder.display());
}
