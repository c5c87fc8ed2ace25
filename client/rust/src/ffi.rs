//! The declarations of gpuops.h.

use std::ffi::{c_char, c_int, c_void};

pub enum Connection {}
pub enum Array {}
pub enum Program {}
pub enum Module {}
pub enum Job {}

pub const HOST: u32 = 1;
pub const SHARED: u32 = 2;
pub const DEVICE: u32 = 3;

pub const NEW_HOST: u32 = 0;
pub const NEW_DEVICE: u32 = 1;
pub const ARRAY: u32 = 2;
pub const MEMORY: u32 = 3;
pub const NAMED: u32 = 4;
pub const INT: u32 = 5;
pub const UINT: u32 = 6;
pub const FLOAT: u32 = 7;
pub const TRUTH: u32 = 8;
pub const BYTES: u32 = 9;

pub const INOUT: u32 = 0;
pub const IN: u32 = 1;
pub const OUT: u32 = 2;

pub const PUT: u32 = 0;
pub const PUT_IF_ABSENT: u32 = 1;
pub const APPEND: u32 = 2;
pub const SET: u32 = 3;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct View {
    pub data: *mut c_void,
    pub shape: *const i64,
    pub rank: u32,
    pub dtype: u32,
}

#[repr(C)]
pub struct ConnectOptions {
    pub size: usize,
    pub socket: *const c_char,
    pub device: *const c_char,
    pub label: *const c_char,
    pub timeout_ms: u32,
    pub no_spin: bool,
    pub keep_waiting: Option<unsafe extern "C" fn(*const c_void) -> bool>,
    pub context: *const c_void,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Bytes {
    pub data: *const u8,
    pub size: usize,
    pub dtype: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union Payload {
    pub memory: View,
    pub array: *mut Array,
    pub named: *const c_char,
    pub integer: i64,
    pub natural: u64,
    pub real: f64,
    pub truth: bool,
    pub bytes: Bytes,
}

#[repr(C)]
pub struct Value {
    pub name: *const c_char,
    pub kind: u32,
    pub access: u32,
    pub payload: Payload,
}

#[repr(C)]
#[derive(Default)]
pub struct JobOptions {
    pub size: usize,
    pub priority: u32,
    pub deadline_ms: u32,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
}

#[repr(C)]
pub struct SearchOptions {
    pub size: usize,
    pub metric: u32,
    pub filter: *const c_char,
    pub filter_args: *const Value,
    pub filter_arg_count: usize,
    pub job: *const JobOptions,
    pub mask: *const Value,
    pub bias: *const Value,
    pub ids: *const Value,
    pub columns: usize,
}

#[repr(C)]
pub struct Definition {
    pub size: usize,
    pub arrays: *const Value,
    pub array_count: usize,
    pub expression: *const c_char,
    pub parameters: *const *const c_char,
    pub parameter_count: usize,
    pub results: *const *const c_char,
    pub result_count: usize,
}

#[repr(C)]
pub struct StoreOptions {
    pub size: usize,
    pub mode: u32,
    pub rows: *const Value,
    pub take: bool,
    pub if_generations: *const u64,
    pub kinds: *const u32,
    pub temporary: bool,
}

#[repr(C)]
pub struct Column {
    pub name: *const c_char,
    pub shape: *const i64,
    pub rank: u32,
    pub dtype: u32,
    pub is_text: bool,
}

#[repr(C)]
pub struct CollectionInfo {
    pub columns: *const Column,
    pub column_count: usize,
    pub length: i64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CollectionOptions {
    pub size: usize,
    pub temporary: bool,
    pub no_sync: bool,
    pub missing_ok: bool,
}

#[repr(C)]
pub struct File {
    pub name: *const c_char,
    pub data: *const u8,
    pub size: usize,
}

#[repr(C)]
pub struct Source {
    pub size: usize,
    pub code: File,
    pub headers: *const File,
    pub header_count: usize,
    pub defines: *const *const c_char,
    pub define_count: usize,
    pub trusted: bool,
}

#[repr(C)]
pub struct Variable {
    pub name: *const c_char,
    pub shape: *const i64,
    pub rank: u32,
    pub dtype: u32,
}

#[repr(C)]
pub struct ModuleInfo {
    pub kernels: *const *const c_char,
    pub kernel_count: usize,
    pub variables: *const Variable,
    pub variable_count: usize,
}

#[repr(C)]
pub struct Launch {
    pub kernel: *mut Program,
    pub args: *const Value,
    pub arg_count: usize,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
}

#[repr(C)]
pub struct Loan {
    pub device: *const c_char,
    pub id: u64,
    pub slab_count: usize,
    pub slabs: *const c_int,
    pub slab_sizes: *const u64,
    pub offset: u64,
    pub view: View,
}

extern "C" {
    pub fn gpuops_connect(options: *const ConnectOptions, c: *mut *mut Connection) -> u32;
    pub fn gpuops_close(c: *mut Connection);
    pub fn gpuops_disconnect(c: *mut Connection);
    pub fn gpuops_socket_path(c: *const Connection) -> *const c_char;
    pub fn gpuops_error_message(c: *const Connection) -> *const c_char;
    pub fn gpuops_output(c: *const Connection) -> *const c_char;
    pub fn gpuops_fd(c: *mut Connection) -> c_int;
    pub fn gpuops_process(c: *mut Connection) -> u32;
    #[allow(dead_code)]
    pub fn gpuops_defer(c: *mut Connection, job: *mut *mut Job);
    pub fn gpuops_query(c: *mut Connection, topic: *const c_char, json: *mut *const c_char) -> u32;

    pub fn gpuops_array_new(
        c: *mut Connection,
        place: u32,
        dtype: u32,
        rank: u32,
        shape: *const i64,
        array: *mut *mut Array,
    ) -> u32;
    pub fn gpuops_array_open(
        c: *mut Connection,
        name: *const c_char,
        array: *mut *mut Array,
    ) -> u32;
    pub fn gpuops_snapshot(
        c: *mut Connection,
        names: *const *const c_char,
        count: usize,
        arrays: *mut *mut Array,
    ) -> u32;
    pub fn gpuops_shared_open(
        c: *mut Connection,
        name: *const c_char,
        dtype: u32,
        rank: u32,
        shape: *const i64,
        array: *mut *mut Array,
    ) -> u32;
    pub fn gpuops_borrow(
        c: *mut Connection,
        array: *const Value,
        key: *const c_char,
        loan: *mut *mut Loan,
    ) -> u32;
    pub fn gpuops_loan_end(loan: *mut Loan);
    pub fn gpuops_array_view(array: *mut Array, view: *mut View) -> u32;
    pub fn gpuops_array_generation(array: *const Array) -> u64;
    #[allow(dead_code)]
    pub fn gpuops_array_kind(array: *const Array) -> u32;
    pub fn gpuops_array_write(array: *mut Array, offset: u64, data: *const u8, size: usize) -> u32;
    pub fn gpuops_array_read(array: *mut Array, offset: u64, data: *mut u8, size: usize) -> u32;
    pub fn gpuops_array_free(array: *mut Array);

    pub fn gpuops_prepare(
        c: *mut Connection,
        text: *const c_char,
        program: *mut *mut Program,
    ) -> u32;
    pub fn gpuops_program_result_count(program: *const Program) -> usize;
    pub fn gpuops_program_free(program: *mut Program);
    pub fn gpuops_submit(
        program: *mut Program,
        args: *const Value,
        arg_count: usize,
        results: *mut Value,
        result_count: usize,
        options: *const JobOptions,
        job: *mut *mut Job,
    ) -> u32;
    pub fn gpuops_job_wait(job: *mut Job, timeout_ms: c_int) -> u32;
    #[allow(dead_code)]
    pub fn gpuops_job_has_ended(job: *const Job) -> bool;
    pub fn gpuops_job_cancel(job: *mut Job) -> u32;
    pub fn gpuops_job_free(job: *mut Job);
    pub fn gpuops_run(
        program: *mut Program,
        args: *const Value,
        arg_count: usize,
        results: *mut Value,
        result_count: usize,
        options: *const JobOptions,
    ) -> u32;
    pub fn gpuops_eval(
        c: *mut Connection,
        text: *const c_char,
        args: *const Value,
        arg_count: usize,
        results: *mut Value,
        result_count: usize,
        options: *const JobOptions,
    ) -> u32;
    pub fn gpuops_search(
        c: *mut Connection,
        rows: *const Value,
        queries: *const Value,
        k: u32,
        results: *mut Value,
        options: *const SearchOptions,
    ) -> u32;

    pub fn gpuops_store(
        c: *mut Connection,
        values: *const Value,
        count: usize,
        options: *const StoreOptions,
        first_row: *mut i64,
    ) -> u32;
    pub fn gpuops_share(c: *mut Connection, name: *const c_char, audience: *const c_char) -> u32;
    pub fn gpuops_remove(c: *mut Connection, name: *const c_char) -> u32;
    #[allow(dead_code)]
    pub fn gpuops_call(
        c: *mut Connection,
        name: *const c_char,
        args: *const Value,
        arg_count: usize,
        results: *mut Value,
        result_count: usize,
        options: *const JobOptions,
    ) -> u32;
    pub fn gpuops_sync(c: *mut Connection) -> u32;

    pub fn gpuops_define(
        c: *mut Connection,
        name: *const c_char,
        definition: *const Definition,
        options: *const StoreOptions,
    ) -> u32;
    pub fn gpuops_load(
        c: *mut Connection,
        name: *const c_char,
        path: *const c_char,
        options: *const StoreOptions,
    ) -> u32;

    pub fn gpuops_collection_open(
        c: *mut Connection,
        name: *const c_char,
        columns: *const Column,
        count: usize,
        options: *const CollectionOptions,
        info: *mut CollectionInfo,
    ) -> u32;
    #[allow(dead_code)]
    pub fn gpuops_collection_put(
        c: *mut Connection,
        name: *const c_char,
        values: *const Value,
        is_text: *const bool,
        count: usize,
        options: *const CollectionOptions,
    ) -> u32;
    pub fn gpuops_collection_upsert(
        c: *mut Connection,
        name: *const c_char,
        values: *const Value,
        count: usize,
        options: *const CollectionOptions,
    ) -> u32;
    pub fn gpuops_collection_delete(
        c: *mut Connection,
        name: *const c_char,
        keys: *const View,
        options: *const CollectionOptions,
        deleted: *mut i64,
    ) -> u32;
    pub fn gpuops_collection_get(
        c: *mut Connection,
        name: *const c_char,
        keys: *const View,
        columns: *const *const c_char,
        count: usize,
        options: *const CollectionOptions,
        arrays: *mut *mut Array,
    ) -> u32;
    pub fn gpuops_collection_search(
        c: *mut Connection,
        name: *const c_char,
        column: *const c_char,
        queries: *const Value,
        k: u32,
        results: *mut Value,
        count: usize,
        options: *const SearchOptions,
    ) -> u32;

    pub fn gpuops_kernel_load(
        c: *mut Connection,
        source: *const Source,
        kernel: *const c_char,
        program: *mut *mut Program,
    ) -> u32;
    pub fn gpuops_kernel_parameter(program: *const Program, index: usize) -> u32;
    pub fn gpuops_module_load(
        c: *mut Connection,
        source: *const Source,
        module: *mut *mut Module,
    ) -> u32;
    pub fn gpuops_module_contents(module: *const Module) -> *const ModuleInfo;
    pub fn gpuops_module_kernel(
        module: *mut Module,
        kernel: *const c_char,
        program: *mut *mut Program,
    ) -> u32;
    pub fn gpuops_module_set(module: *mut Module, values: *const Value, count: usize) -> u32;
    pub fn gpuops_module_get(module: *mut Module, values: *const Value, count: usize) -> u32;
    pub fn gpuops_module_free(module: *mut Module);
    pub fn gpuops_sequence_run(
        c: *mut Connection,
        launches: *const Launch,
        count: usize,
        options: *const JobOptions,
    ) -> u32;
    pub fn gpuops_sequence_submit(
        c: *mut Connection,
        launches: *const Launch,
        count: usize,
        options: *const JobOptions,
        job: *mut *mut Job,
    ) -> u32;
    pub fn gpuops_compile(
        c: *mut Connection,
        source: *const Source,
        format: u32,
        arch: *const c_char,
        image: *mut *const u8,
        size: *mut usize,
    ) -> u32;
}
